"""The loop around an exported decoder, whose caches stay on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import onnx2gpu

Array = NDArray[Any]
Cache = list[Any]

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class Decoder:
    """A session whose outputs are the logits, then a `present` for each `past_key_values`."""

    def __init__(self, session: onnx2gpu.Session) -> None:
        self.session = session
        self._ports = {port.name: port for port in session.get_inputs()}
        self.pasts = [name for name in self._ports if name.startswith("past_key_values")]
        self._presents = [port.name for port in session.get_outputs()[1:]]

    def empty_cache(self, batch: int = 1) -> Cache:
        port = self._ports[self.pasts[0]]
        _, heads, _, head = port.shape
        return [np.zeros((batch, heads, 0, head), _TYPES[port.type])] * len(self.pasts)

    def feed(self, tokens: Array, cache: Cache, length: int) -> dict[str, Any]:
        """The inputs for `tokens`, of shape [batch, new], after `length` in the cache."""
        batch, new = tokens.shape
        feed = dict(zip(self.pasts, cache, strict=True), input_ids=tokens)
        feed["attention_mask"] = np.ones((batch, length + new), np.int64)
        return feed

    def step(self, tokens: Array, cache: Cache, length: int) -> tuple[Array, Cache]:
        """The logits, and the cache with `tokens` added."""
        feed = self.feed(tokens, cache, length)
        logits, *cache = self.session.run(None, feed, on_device=self._presents)
        return logits, cache
