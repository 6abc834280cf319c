"""Scattering, in which no two threads write one element, so the bits never depend on timing."""

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.folding import NOBODY
from onnx2gpu.graph.movement import iota, replaced, take, take_along
from onnx2gpu.graph.scan import Combine, cumulate, delayed
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.sorting import arg_sort
from onnx2gpu.graph.tensor import Constant, Tensor, equal, expand, fold, maximum, where


class LastWriter(Tensor):
    """For each place along an axis, the last position where its input names it, or `NOBODY`."""

    def __init__(self, targets: Tensor, axis: int, length: Size) -> None:
        super().__init__(replaced(targets.shape, axis, length), INT32, targets)
        self.axis = axis


class Overwritten(Tensor):
    """Its first input, with updates at the places that targets name: each once, or `NOBODY`."""

    def __init__(self, x: Tensor, targets: Tensor, updates: Tensor, axis: int) -> None:
        super().__init__(x.shape, x.dtype, x, expand(targets, updates.shape), updates)
        self.axis = axis


def checked(indices: Tensor, length: Size) -> Tensor:
    """As int32, with negative ones counted from the end. Those out of range are an error."""
    return take(iota(length, INT32), indices, 0)


def last_writer(targets: Tensor, axis: int, length: Size) -> Tensor:
    """`targets` are int32. Those outside the axis are ignored."""
    writers = LastWriter(targets, axis, length)
    if not isinstance(targets, Constant):
        return writers
    folded = fold("last writer", (axis, writers.shape), [targets], writers.shape, INT32)
    return writers if folded is None else folded


def scatter(
    x: Tensor, targets: Tensor, updates: Tensor, axis: int, combine: Combine | None = None
) -> Tensor:
    """Replace elements of `x` by updates, or combine them with all of theirs.

    `targets` are `checked` positions along the axis, and broadcast to `updates` along the
    others, where `updates` is as long as `x`. Of several replacements, the last counts.
    """
    if not combine:
        writers = last_writer(targets, axis, x.shape[axis])
        return where(writers > NOBODY, take_along(updates, maximum(writers, 0), axis), x)
    order = arg_sort(targets, axis, targets.shape[axis])
    targets = take_along(targets, order, axis)
    totals = cumulate(combine, take_along(updates, order, axis), axis, groups=targets)
    goes_on = equal(targets, delayed(targets, axis, NOBODY, places=-1))
    totals = combine(take_along(x, targets, axis), totals)
    return Overwritten(x, where(goes_on, NOBODY, targets), totals, axis)
