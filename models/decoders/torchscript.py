"""How the TorchScript exporter, which optimum uses, writes PyTorch's operations."""

import numpy as np
from onnx import numpy_helper

from models.decoders.builder import INT64, Graph
from models.decoders.weights import Array


class Traced(Graph):
    def literal(self, array: Array) -> str:
        return self.op("Constant", value=numpy_helper.from_array(array))

    def size(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), axis, axis=0)

    def unsqueeze(self, x: str, *axes: int) -> str:
        for axis in axes:
            x = self.op("Unsqueeze", x, [axis])
        return x

    def sizes(self, *sizes: int | str) -> str:
        vectors = [self.unsqueeze(n, 0) if isinstance(n, str) else [n] for n in sizes]
        return self.op("Concat", *vectors, axis=0)

    def reshape(self, x: str, *sizes: int | str) -> str:
        return self.op("Reshape", x, self.sizes(*sizes))

    def ones_like(self, sizes: str) -> str:
        one = numpy_helper.from_array(np.ones(1, np.int64))
        return self.op("ConstantOfShape", self.op("Shape", sizes), value=one)

    def expand(self, x: str, *sizes: int | str) -> str:
        op = self.op
        asked = op("Reshape", self.sizes(*sizes), [-1])
        ones = self.ones_like(asked)
        return op("Expand", x, op("Where", op("Equal", asked, op("Mul", ones, -1)), ones, asked))

    def arange(self, *bounds: int | str) -> str:
        casts = [self.op("Cast", n, to=INT64) if isinstance(n, str) else n for n in bounds]
        return self.op("Range", *casts, 1)

    def swap_heads(self, x: str, out: list[str] | None = None) -> str:
        return self.op("Transpose", x, out=out, perm=[0, 2, 1, 3])

    def cut(self, mask: str, keys: str) -> str:
        return self.op("Slice", mask, [0], self.unsqueeze(self.size(keys, 2), 0), [3], [1])

    def attend(self, q: str, turned_k: str, v: str, mask: str | None, scale: np.floating) -> str:
        """`scaled_dot_product_attention`. Queries and keys are each multiplied by `scale`."""
        op = self.op
        scores = op("MatMul", op("Mul", q, scale), op("Mul", turned_k, scale))
        if not mask:
            return op("MatMul", op("Softmax", scores, axis=-1), v)
        zero, lowest = (np.array([value], scale.dtype) for value in (0, -np.inf))
        weights = op("Softmax", op("Add", scores, op("Where", mask, zero, lowest)), axis=-1)
        return op("MatMul", op("Where", op("IsNaN", weights), zero, weights), v)
