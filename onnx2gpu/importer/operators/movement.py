"""Operators that rearrange, cut, join, pad or gather elements."""

from collections.abc import Sequence
from itertools import accumulate

from onnx2gpu.graph import movement
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.host import read_ints, read_sizes
from onnx2gpu.graph.movement import (
    iota,
    lookup,
    narrow,
    normal_axis,
    reindex,
    replaced,
    reshape,
    squeeze,
    unsqueeze,
)
from onnx2gpu.graph.sizes import Size, ceil_div, larger, same, smaller
from onnx2gpu.graph.tensor import Operand, Tensor, cast, expand, where
from onnx2gpu.importer.operators.arguments import (
    check_choice,
    check_least,
    check_rank,
    distinct_axes,
)
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_PAD_MODES = ("constant", "reflect", "edge", "wrap")


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    distinct_axes(perm or (), len(perm or ()))
    return movement.transpose(x, perm or reversed(range(x.rank)))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = read_sizes(repeats)
    if len(counts) != x.rank:
        raise ModelError(f"{len(counts)} repeats do not fit the shape {list(x.shape)}")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = expand(unsqueeze(x, *range(0, 2 * x.rank, 2)), [n for pair in pairs for n in pair])
    return reshape(copies, [count * length for count, length in pairs])


@operator("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return movement.concat([first, *others], axis)


def split_into(x: Tensor, axis: int, lengths: Sequence[Size]) -> tuple[Tensor, ...]:
    if sum(lengths) != x.shape[normal_axis(axis, x.rank)]:
        raise ModelError(f"cannot split axis {axis} of {list(x.shape)} into {list(lengths)}")
    starts = accumulate(lengths, initial=0)
    return tuple(narrow(x, axis, start, n) for n, start in zip(lengths, starts, strict=False))


def _split(x: Tensor, axis: int, lengths: Sequence[Size], count: int) -> tuple[Tensor, ...]:
    if not lengths:
        total = x.shape[normal_axis(axis, x.rank)]
        part = ceil_div(total, count)
        last = part if total % count == 0 else total - part * (count - 1)
        lengths = [*[part] * (count - 1), last]
    if len(lengths) != count:
        raise ModelError(f"{len(lengths)} parts do not match {count} outputs")
    return split_into(x, axis, lengths)


@operator("Split")
def split_by_attributes(
    x: Tensor, *, axis: int = 0, split: Sequence[int] = (), output_count: int
) -> tuple[Tensor, ...]:
    check_least(0, split=min(split, default=0))
    return _split(x, axis, split, output_count)


@operator("Split", since=13)
def split(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Tensor, ...]:
    check_choice("num_outputs", num_outputs, (output_count, None))
    return _split(x, axis, () if lengths is None else read_sizes(lengths), output_count)


def _slice_axis(x: Tensor, axis: int, start: Size, end: Size, step: int) -> Tensor:
    # Whether a bound is clamped rarely changes, and guarding on it keeps the lengths simple.
    length = x.shape[axis]
    start, end = (bound + length if bound < 0 else bound for bound in (start, end))
    if step > 0:
        start = max(start, 0)
        distance = min(end, length) - start
    else:
        start = min(max(start, 0), length - 1)
        distance = start - max(end, -1)
    if distance <= 0:
        return narrow(x, axis, 0, 0)
    count = ceil_div(distance, abs(step))
    return narrow(x, axis, start, count, 1 if same(count, 1) else step)


def _slice(
    x: Tensor, starts: Sequence[Size], ends: Sequence[Size], axes: Sequence[int], steps: list[int]
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps differ in length")
    if 0 in steps:
        raise ModelError("a step is zero")
    for bounds in zip(distinct_axes(axes, x.rank), starts, ends, steps, strict=True):
        x = _slice_axis(x, *bounds)
    return x


@operator("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Tensor:
    return _slice(x, starts, ends, axes, [])


@operator("Slice", since=10)
def slice_by_inputs(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    chosen, strides = ([] if values is None else read_ints(values) for values in (axes, steps))
    return _slice(x, read_sizes(starts), read_sizes(ends), chosen, strides)


def _extend_axis(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """Pad one axis with its own elements, after cropping it where an amount is negative."""
    start = max(-before, 0)
    x = narrow(x, axis, start, x.shape[axis] - start - max(-after, 0))
    length, before, after = x.shape[axis], max(before, 0), max(after, 0)
    if same(before + after, 0):
        return x
    if same(length, 0):
        raise ModelError(f"cannot pad the empty axis {axis} in mode {mode}")
    period = length if mode == "wrap" else 2 * (length - 1)
    is_edge = mode == "edge" or period == 0
    repeats = mode == "wrap" or (not is_edge and (before >= length or after >= length))

    def source(position: Size) -> Size:
        offset = position - before
        if is_edge:
            return smaller(larger(offset, 0), length - 1)
        offset = (position + -before % period) % period if repeats else larger(-offset, offset)
        return offset if mode == "wrap" else smaller(period - offset, offset)

    shape = replaced(x.shape, axis, before + length + after)
    return reindex(x, shape, lambda p: replaced(p, axis, source(p[axis])))


def _pad(x: Tensor, pads: Sequence[Size], axes: Sequence[int], fill: Operand, mode: str) -> Tensor:
    if len(pads) != 2 * len(axes):
        raise ModelError(f"{len(pads)} pads do not fit {len(axes)} axes")
    before, after = (
        [side[axes.index(axis)] if axis in axes else 0 for axis in range(x.rank)]
        for side in (pads[: len(axes)], pads[len(axes) :])
    )
    if mode == "constant":
        return movement.pad(x, before, after, fill)
    for axis in axes:
        x = _extend_axis(x, axis, before[axis], after[axis], mode)
    return x


@operator("Pad")
def pad_by_attributes(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    check_choice("mode", mode, _PAD_MODES)
    return _pad(x, pads, range(x.rank), value, mode)


@operator("Pad", since=11)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    check_choice("mode", mode, _PAD_MODES)
    chosen = range(x.rank) if axes is None else distinct_axes(read_ints(axes), x.rank)
    return _pad(x, read_sizes(pads), chosen, 0 if value is None or value.is_empty else value, mode)


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, ("DCR", "CRD"))
    check_least(1, blocksize=blocksize)
    if x.rank != 4:
        raise ModelError(f"cannot move blocks of {blocksize} in the shape {list(x.shape)}")


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    split = (*block, depth) if mode == "DCR" else (depth, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = movement.transpose(reshape(x, [batch, *split, height, width]), order)
    return reshape(blocks, [batch, depth, height * blocksize, width * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(
        movement.transpose(blocks, order), [batch, channels * blocksize**2, rows, columns]
    )


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    check_choice("(batch_axis, time_axis)", (batch_axis, time_axis), [(0, 1), (1, 0)])
    check_rank(x, 2)
    ends = reshape(cast(lengths, INT32), replaced([1] * x.rank, batch_axis, x.shape[batch_axis]))
    times = iota(x.shape[time_axis], INT32, trailing=x.rank - time_axis - 1)
    return _gather_along(x, where(times < ends, ends - 1 - times, times), time_axis, x)


def _gather_along(x: Tensor, indices: Tensor, axis: int, like: Tensor) -> Tensor:
    return lookup(x, [indices if i == axis else i for i in range(x.rank)], like.shape)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return movement.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normal_axis(axis, x.rank)
    others = (i for i in range(x.rank) if i != axis)
    if indices.rank != x.rank or any(indices.shape[i] > x.shape[i] for i in others):
        raise ModelError(f"indices of {list(indices.shape)} do not fit data of {list(x.shape)}")
    return _gather_along(x, indices, axis, indices)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    check_least(0, batch_dims=batch_dims)
    check_rank(indices, 1)
    indexed = batch_dims + int(indices.shape[-1])
    if (
        batch_dims >= indices.rank
        or indexed > x.rank
        or indices.shape[:batch_dims] != x.shape[:batch_dims]
    ):
        raise ModelError(f"indices of {list(indices.shape)} do not fit data of {list(x.shape)}")
    shape = (*indices.shape[:-1], *x.shape[indexed:])
    kept = range(indices.rank - 1, len(shape))
    columns = (squeeze(narrow(indices, -1, i, 1), -1) for i in range(indexed - batch_dims))
    return lookup(x, [*range(batch_dims), *(unsqueeze(c, *kept) for c in columns), *kept], shape)
