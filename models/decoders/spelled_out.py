"""The Llama of the transformers library, as far as PyTorch's two exporters write it alike."""

from typing import Any

import numpy as np

from models.decoders.builder import END, EPSILON, FLOAT, HALF, Llama


class SpelledOut(Llama):
    def reciprocal(self, x: str) -> str:
        raise NotImplementedError

    def attention(self, x: str, layer: int) -> str:
        raise NotImplementedError

    def layers(self, x: str) -> None:
        for layer in range(self.shape.layers):
            attended = self.attention(self._normalise(x), layer)
            x = self.op("Add", x, self.mix_heads(attended, layer))
            x = self.op("Add", x, self.feed_forward(self._normalise(x), layer))
        self.logits(self._normalise(x), "new")

    def frequency_column(self) -> str:
        return self.constant(self.frequencies.astype(np.float32)[None, :, None])

    def angles(self, frequencies: str, positions: str) -> str:
        half = self.op("Transpose", self.op("MatMul", frequencies, positions), perm=[0, 2, 1])
        return self.op("Concat", half, half, axis=-1)

    def rotate(self, x: str, waves: list[str], middles: tuple[Any, Any]) -> str:
        op, (cos, sin) = self.op, waves
        low, high = (
            op("Slice", x, [0], middles[0], [3], [1]),
            op("Slice", x, middles[1], [END], [3], [1]),
        )
        turned = op("Concat", op("Neg", high), low, axis=-1)
        return op("Add", op("Mul", x, cos), op("Mul", turned, sin))

    def append(self, layer: int, k: str, v: str, past_length: str) -> list[str]:
        pasts, presents = self.caches(layer, past_length, f"{past_length} + new")
        for past, new, present in zip(pasts, (k, v), presents, strict=True):
            self.op("Concat", past, new, out=[present], axis=-2)
        return presents

    def _normalise(self, x: str) -> str:
        op = self.op
        x = op("Cast", x, to=FLOAT)
        mean = op("ReduceMean", op("Pow", x, np.float32(2)), [-1], keepdims=1)
        scale = self.reciprocal(op("Sqrt", op("Add", mean, np.float32(EPSILON))))
        return op("Mul", self.gain(), op("Cast", op("Mul", x, scale), to=HALF))
