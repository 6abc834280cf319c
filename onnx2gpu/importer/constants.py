"""A model's initializers as tensors."""

from typing import Any

import numpy as np

from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import INT32, UINT8
from onnx2gpu.graph.folding import Recipe
from onnx2gpu.graph.movement import iota, narrow, reshape
from onnx2gpu.graph.tensor import SMALL, Constant, Elementwise, Tensor, apply, cast, constant
from onnx2gpu.model import Initializer
from onnx2gpu.model.elements import is_four_bit


class FourBit(Elementwise):
    """Bytes that the model declares as 4-bit integers, which matters to what saturates."""

    def __init__(self, pairs: Constant, shape: tuple[int, ...], signed: bool) -> None:
        x = _unpacked(pairs, shape, signed)
        super().__init__("copy", x.shape, x.dtype, x)
        self.pairs = pairs.recipe

    @property
    def attributes(self) -> dict[str, Any]:
        return {}


def initializer_tensor(name: str, initializer: Initializer) -> Tensor:
    data, dtype, shape = initializer.data, initializer.dtype, initializer.shape
    if is_four_bit(dtype):
        pairs = initializer_tensor(name, Initializer(data, UINT8, (data.size,)))
        assert isinstance(pairs, Constant)
        return FourBit(pairs, shape, signed=dtype.name == "int4")
    if data.size <= SMALL:
        return constant(np.asarray(data).reshape(shape), dtype)
    return Constant(Recipe(digest(name), shape, dtype, "stored", (data,)))


def _unpacked(pairs: Tensor, shape: tuple[int, ...], signed: bool) -> Tensor:
    """Widening is never folded, so the device holds the pairs and unpacks them as it reads."""
    word = cast(reshape(pairs, [-1, 1]), INT32)
    halves = apply("shift_right", word, iota(2, INT32) * 4) & 0xF
    halves = (halves ^ 8) - 8 if signed else halves
    flat = reshape(cast(halves, np.dtype(np.int8) if signed else UINT8), [-1])
    return reshape(narrow(flat, 0, 0, int(np.prod(shape))), shape)
