"""Operators that write to the places that indices name."""

from collections.abc import Sequence
from operator import add, mul

from onnx2gpu.graph.dtypes import BOOL, INT32, INT64, is_float
from onnx2gpu.graph.host import read_sizes
from onnx2gpu.graph.movement import (
    concat,
    narrow,
    normal_axis,
    replaced,
    reshape,
    take_along,
    unsqueeze,
)
from onnx2gpu.graph.scan import Combine
from onnx2gpu.graph.scattering import checked, scatter
from onnx2gpu.graph.sizes import Size, product
from onnx2gpu.graph.tensor import Elementwise, Tensor, apply, cast, expand, full, maximum, minimum
from onnx2gpu.importer.operators.arguments import check_choice, check_rank, widened
from onnx2gpu.importer.operators.geometry import check_window, window_geometry
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_REDUCTIONS: dict[str, Combine | None] = {
    "none": None,
    "add": add,
    "mul": mul,
    "max": maximum,
    "min": minimum,
}
_ON_BOOLS = {"add": "max", "mul": "min"}


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    _check_reduction(x, reduction)
    axis = normal_axis(axis, x.rank)
    others = [i for i in range(x.rank) if i != axis]
    if indices.rank != x.rank or any(indices.shape[i] > x.shape[i] for i in others):
        raise ModelError(f"indices of {list(indices.shape)} do not fit data of {list(x.shape)}")
    _check_updates(x, updates, indices.shape)
    if updates.is_empty:
        return x

    for other in others:
        reached, length = updates.shape[other], x.shape[other]
        if reached < length:
            part = narrow(x, other, 0, reached)
            part = scatter_elements(part, indices, updates, axis=axis, reduction=reduction)
            return concat([part, narrow(x, other, reached, length - reached)], other)
    return _scatter(x, checked(_unexpanded(indices, axis), x.shape[axis]), updates, axis, reduction)


def _unexpanded(indices: Tensor, axis: int) -> Tensor:
    """Exporters repeat an index along a whole row. It need be sorted only once."""
    if not (isinstance(indices, Elementwise) and indices.function == "copy"):
        return indices
    (compact,) = indices.inputs
    compact = unsqueeze(compact, *range(indices.rank - compact.rank))
    return expand(compact, replaced(compact.shape, axis, indices.shape[axis]))


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    _check_reduction(x, reduction)
    check_rank(indices, 1)
    indexed = int(indices.shape[-1])
    if indexed > x.rank:
        raise ModelError(f"indices of {list(indices.shape)} do not fit data of {list(x.shape)}")
    _check_updates(x, updates, (*indices.shape[:-1], *x.shape[indexed:]))
    if updates.is_empty:
        return x

    count, width = product(indices.shape[:-1]), product(x.shape[indexed:])
    coordinates = reshape(indices, [count, indexed])
    targets = full([count, 1], 0, INT32)
    for axis, length in enumerate(x.shape[:indexed]):
        targets = targets * length + checked(narrow(coordinates, 1, axis, 1), length)
    rows = reshape(x, [product(x.shape[:indexed]), width])
    return reshape(_scatter(rows, targets, reshape(updates, [count, width]), 0, reduction), x.shape)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    check_window(kernel_shape, "NOTSET", (), pads, strides)
    window = window_geometry(x.shape, kernel_shape, pads=pads, strides=strides)
    axes = zip(x.shape[2:], window.kernel, window.strides, window.before, window.after, strict=True)
    lengths = [
        (n - 1) * stride + kernel - before - after for n, kernel, stride, before, after in axes
    ]
    shape = [*x.shape[:2], *lengths] if output_shape is None else read_sizes(output_shape)
    if len(shape) != x.rank or indices.shape != x.shape:
        raise ModelError(f"cannot unpool {list(x.shape)} to {shape} by {list(indices.shape)}")
    zeros = reshape(full(shape, 0, x.dtype), [-1])
    return reshape(scatter_elements(zeros, reshape(indices, [-1]), reshape(x, [-1])), shape)


def _check_reduction(x: Tensor, reduction: str) -> None:
    check_choice("reduction", reduction, [*_REDUCTIONS, "mean"])
    if reduction == "mean" and x.dtype == BOOL:
        raise ModelError("booleans have no mean")


def _check_updates(x: Tensor, updates: Tensor, shape: tuple[Size, ...]) -> None:
    if updates.dtype != x.dtype or updates.shape != shape:
        raise ModelError(
            f"the updates must be {x.dtype} of {list(shape)}, "
            f"not {updates.dtype} of {list(updates.shape)}"
        )


def _scatter(x: Tensor, targets: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    if reduction == "mean":
        return cast(_scatter_mean(x, targets, updates, axis), x.dtype)
    if x.dtype == BOOL:
        reduction = _ON_BOOLS.get(reduction, reduction)
    return scatter(x, targets, updates, axis, _REDUCTIONS[reduction])


def _scatter_mean(x: Tensor, targets: Tensor, updates: Tensor, axis: int) -> Tensor:
    """No sum is formed that could overflow where the mean would not."""
    ones = full(replaced(targets.shape, axis, x.shape[axis]), 1, INT32)
    counts = scatter(ones, targets, full(targets.shape, 1, INT32), axis, add)
    shares = take_along(counts, targets, axis)
    if is_float(x.dtype):
        x, updates = widened(x), widened(updates)
        return scatter(
            x / cast(counts, x.dtype), targets, updates / cast(shares, x.dtype), axis, add
        )

    def divided(y: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
        """Rounded down, and the remainder."""
        y = y if y.dtype.itemsize == INT64.itemsize else cast(y, INT64)
        divisor = cast(divisor, y.dtype)
        return y / divisor - cast(apply("fmod", y, divisor) < 0, y.dtype), y % divisor

    pairs = zip(divided(x, counts), divided(updates, shares), strict=True)
    whole, rest = (scatter(own, targets, others, axis, add) for own, others in pairs)
    return whole + divided(rest, counts)[0]
