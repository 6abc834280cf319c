"""Running totals along an axis."""

import operator
from collections.abc import Callable
from itertools import accumulate
from typing import TypeAlias

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import (
    concat,
    iota,
    move_axis,
    narrow,
    normal_axis,
    pad,
    replaced,
    reshape,
)
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import ceil_div, hint, same
from onnx2gpu.graph.tensor import MAX_SIZES, Constant, Operand, Sizes, Tensor, equal, expand, where

Combine: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""An associative elementwise function, of the earlier operand and the later."""

CHUNK = 2048
LONG = 4 * CHUNK
"""Beyond this length, sharing an axis among workgroups is worth more dispatches."""


class Scan(Tensor):
    """Each element of its first input, combined with all before it along an axis.

    A second input gives each element's group, and a total starts anew with each group.
    """

    def __init__(self, combine: Combine, axis: int, x: Tensor, *groups: Tensor) -> None:
        super().__init__(x.shape, x.dtype, x, *groups)
        self.combine, self.axis = combine, axis


def cumulate(combine: Combine, x: Tensor, axis: int, groups: Tensor | None = None) -> Tensor:
    """`groups` are int32, broadcast to `x`, and sorted along the axis."""
    axis = normal_axis(axis, x.rank)
    length = x.shape[axis]
    if x.is_empty or same(length, 1):
        return x
    if groups is None and isinstance(x, Constant | Sizes) and hint(x.size) <= MAX_SIZES:
        slices = (narrow(x, axis, start, 1) for start in range(length))  # shape arithmetic
        return concat(list(accumulate(slices, combine)), axis)
    if length > LONG:
        return _in_chunks(combine, x, axis, groups)
    return Scan(combine, axis, x, *([] if groups is None else [expand(groups, x.shape)]))


def delayed(x: Tensor, axis: int, fill: Operand, places: int = 1) -> Tensor:
    """Move every element on along an axis."""
    later_axes = [0] * (x.rank - 1 - axis)
    return pad(x, [places, *later_axes], [-places, *later_axes], fill)


def _in_chunks(combine: Combine, x: Tensor, axis: int, groups: Tensor | None) -> Tensor:
    """Cumulate within each chunk, and then over the chunks' totals."""
    length = x.shape[axis]
    count = ceil_div(length, CHUNK)
    later_axes = [0] * (x.rank - 1 - axis)

    def chunked(y: Tensor) -> Tensor:
        padded = pad(y, [0, *later_axes], [count * CHUNK - length, *later_axes])
        return reshape(padded, [*y.shape[:axis], count, CHUNK, *y.shape[axis + 1 :]])

    def last(y: Tensor) -> Tensor:
        return narrow(y, axis + 1, CHUNK - 1, 1)

    groups = None if groups is None else chunked(groups)
    within = cumulate(combine, chunked(x), axis + 1, groups)
    if combine is operator.add and groups is None and not later_axes and count <= CHUNK:
        whole = within + _sums_of_earlier(last(within))
    else:
        totals = cumulate(combine, last(within), axis, None if groups is None else last(groups))
        continues = iota(count, INT32, trailing=x.rank - axis) > 0
        if groups is not None:
            continues = continues & equal(groups, delayed(last(groups), axis, 0))
        whole = where(continues, combine(delayed(totals, axis, 0), within), within)
    return narrow(reshape(whole, replaced(x.shape, axis, count * CHUNK)), axis, 0, length)


def _sums_of_earlier(totals: Tensor) -> Tensor:
    """For [..., count, 1]. Its rows are as long as chunks, so one kernel sums and adds them."""
    count = totals.shape[-2]
    row = pad(move_axis(totals, -2, -1), [0], [CHUNK - count])
    is_earlier = iota(CHUNK, INT32) < iota(count, INT32, trailing=1)
    return reduce("add", where(is_earlier, row, 0), [-1])
