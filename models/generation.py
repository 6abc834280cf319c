"""One step of an exported decoder, whose caches stay on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import onnx2gpu

Array = NDArray[Any]
Cache = list[Any]

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class Decoder:
    """A session whose outputs are the logits, then a `present` for each `past_key_values`.

    Args:
        head_size: For a model that leaves it open, as onnxruntime-genai's do.
    """

    def __init__(self, session: onnx2gpu.Session, head_size: int | None = None) -> None:
        self.session, self._head_size = session, head_size
        self._ports = {port.name: port for port in session.get_inputs()}
        self.pasts = [name for name in self._ports if name.startswith("past_key_values")]
        self.presents = [port.name for port in session.get_outputs()[1:]]
        self.has_fixed_cache = "write_indices" in self._ports

    def empty_cache(self, batch: int = 1, capacity: int = 0) -> Cache:
        """Only a cache of fixed size has a use for `capacity`."""
        port = self._ports[self.pasts[0]]
        _, heads, _, head = port.shape
        shape: Any = batch, heads, capacity if self.has_fixed_cache else 0, self._head_size or head
        return [np.zeros(shape, _TYPES[port.type])] * len(self.pasts)

    def feed(self, tokens: Array, cache: Cache, length: int) -> dict[str, Any]:
        """The inputs for `tokens`, of shape [batch, new], after `length` in the cache."""
        batch, new = tokens.shape
        feed = dict(zip(self.pasts, cache, strict=True), input_ids=tokens)
        if "attention_mask" in self._ports:
            feed["attention_mask"] = np.ones((batch, length + new), np.int64)
        if "position_ids" in self._ports:
            feed["position_ids"] = np.arange(length, length + new)[None].repeat(batch, 0)
        if self.has_fixed_cache:
            feed["write_indices"] = np.full(batch, length)
            feed["nonpad_kv_seqlen"] = np.full(batch, length + new)
        return feed

    def step(self, tokens: Array, cache: Cache, length: int) -> tuple[Array, Cache]:
        """The logits, and the cache with `tokens` added. One of fixed size is changed in place."""
        feed = self.feed(tokens, cache, length)
        if self.has_fixed_cache and isinstance(cache[0], onnx2gpu.DeviceArray):
            into = dict(zip(self.presents, cache, strict=True))
            logits, *cache = self.session.run(None, feed, into=into)
        else:
            logits, *cache = self.session.run(None, feed, on_device=self.presents)
        return logits, cache


class MergedDecoder(Decoder):
    """The decoder of a model such as Whisper, as optimum merges it, on the encoder's output."""

    def __init__(self, session: onnx2gpu.Session, encoded: Any) -> None:
        super().__init__(session)
        self._encoded = encoded

    def feed(self, tokens: Array, cache: Cache, length: int) -> dict[str, Any]:
        more = {"encoder_hidden_states": self._encoded, "use_cache_branch": np.array([length > 0])}
        return super().feed(tokens, cache, length) | more

    def step(self, tokens: Array, cache: Cache, length: int) -> tuple[Array, Cache]:
        logits, presents = super().step(tokens, cache, length)
        # Only the first call returns the cache of cross-attention. Later ones return it empty.
        return logits, [
            past if length and ".encoder." in name else present
            for name, past, present in zip(self.pasts, cache, presents, strict=True)
        ]
