"""Stable sorting. It gives positions, from which a lookup takes the elements."""

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT32, INT32, INT64, UINT32, is_float
from onnx2gpu.graph.movement import move_axis, replaced
from onnx2gpu.graph.sizes import Size, same
from onnx2gpu.graph.tensor import Tensor, apply, cast, dimensions, full, where

UINT64 = np.dtype(np.uint64)


class Sort(Tensor):
    """Where the least few unsigned keys lie along the last axis, in order. Ties keep theirs."""

    def __init__(self, keys: Tensor, count: Size) -> None:
        super().__init__(dimensions(replaced(keys.shape, -1, count)), INT32, keys)


def arg_sort(x: Tensor, axis: int, count: Size, descending: bool = False) -> Tensor:
    """The positions of the first `count` elements in order. NaN is greater than any number."""
    keys = _ordered_bits(move_axis(x, axis, -1))
    order: Tensor = Sort(~keys if descending else keys, count)
    if order.is_empty or same(keys.shape[-1], 1):
        order = full(order.shape, 0, INT32)
    return move_axis(order, -1, axis)


def _ordered_bits(x: Tensor) -> Tensor:
    """Unsigned integers that compare as the elements do."""
    is_long = x.dtype.itemsize == 8
    unsigned = UINT64 if is_long else UINT32
    sign = 1 << (8 * unsigned.itemsize - 1)
    if not is_float(x.dtype):
        if x.dtype.kind != "i":
            return cast(x, unsigned)
        return cast(cast(x, INT64 if is_long else INT32), unsigned) ^ sign
    bits = apply("bitcast", x if is_long else cast(x, FLOAT32), dtype=unsigned)
    magnitude = bits & (sign - 1)  # so that both zeros are equal
    ordered = where(bits < sign, sign + magnitude, sign - magnitude)
    return where(apply("isnan", x), 2 * sign - 1, ordered)
