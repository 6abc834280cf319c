"""Operators that read an image at computed positions, and the grids of such positions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce as combine
from typing import Any, NamedTuple

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import BOOL, INT32
from onnx2gpu.graph.host import read_ints, read_sizes
from onnx2gpu.graph.movement import (
    concat,
    iota,
    lookup,
    move_axis,
    narrow,
    pad,
    reshape,
    squeeze,
    take,
    unsqueeze,
)
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import Shape, Size, larger, product
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, equal, full, maximum, where
from onnx2gpu.importer.operators.arguments import (
    check_choice,
    check_least,
    check_rank,
    per_channel,
    widened,
)
from onnx2gpu.importer.operators.arithmetic import clamp
from onnx2gpu.importer.operators.geometry import check_window, entries, window_geometry
from onnx2gpu.importer.operators.resize import cubic
from onnx2gpu.importer.registry import operator
from onnx2gpu.limits import check_limit
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

MAX_NEIGHBOURS = 256
"""The pixels that one interpolation reads."""
MAX_BIN_SAMPLES = 4096
"""The samples along each side of a bin in RoiAlign."""
_FARTHEST = 2.0**30
_CUBIC_SHARPNESS = -0.75


class _Taps(NamedTuple):
    """Positions along one axis of an image, and their weights, listed along a first axis."""

    pixels: Tensor
    weights: Tensor


def _taps(position: Tensor, mode: str = "linear") -> _Taps:
    position = unsqueeze(clamp(position, -_FARTHEST, _FARTHEST), 0)
    if mode == "nearest":
        return _Taps(cast(apply("round", position), INT32), full([1], 1, position.dtype))
    reach = 1 if mode == "linear" else 2
    steps = iota(2 * reach, INT32, trailing=position.rank - 1) - (reach - 1)
    floor = apply("floor", position)
    distances = abs(position - floor - cast(steps, position.dtype))
    weights = 1 - distances if mode == "linear" else cubic(_CUBIC_SHARPNESS, distances)
    return _Taps(cast(floor, INT32) + steps, weights)


def _framed(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Frame the last axes of `x` with zeros, and point the indices outside it at the frame."""
    ones, lengths = [1] * len(indices), x.shape[-len(indices) :]
    moved = [clamp(index + 1, 0, n + 1) for index, n in zip(indices, lengths, strict=True)]
    return pad(x, ones, ones), moved


def _weighted_pixels(
    x: Tensor, leading: Sequence[Tensor | int], axes: Sequence[_Taps], shape: Shape
) -> Iterator[Tensor]:
    """The terms of an interpolation, with zeros outside the image."""
    counts = [int(taps.pixels.shape[0]) for taps in axes]
    check_limit(math.prod(counts), MAX_NEIGHBOURS, "the size of the interpolation")
    framed, indices = _framed(x, [taps.pixels for taps in axes])
    for choice in itertools.product(*map(range, counts)):
        chosen = [take(index, constant(i), 0) for index, i in zip(indices, choice, strict=True)]
        term = widened(lookup(framed, [*leading, *chosen], shape))
        for taps, i in zip(axes, choice, strict=True):
            term = term * take(taps.weights, constant(i), 0)
        yield term


def _padded(index: Tensor, length: Size, padding_mode: str, align_corners: int) -> Tensor:
    if padding_mode == "zeros":
        return index
    if padding_mode == "border" or length == 1:
        return clamp(index, 0, length - 1)
    # The mirrors stand on the centres of the outer pixels, or else on their edges.
    index = index % (2 * length - 2 if align_corners else 2 * length)
    return where(index < length, index, 2 * length - (2 if align_corners else 1) - index)


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")  # as opset 16 spells them
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_rank(x, 3)
    if grid.rank != x.rank or grid.shape[0] != x.shape[0] or grid.shape[-1] != x.rank - 2:
        raise ModelError(f"a grid of {list(grid.shape)} does not fit {list(x.shape)}")
    axes = []
    for axis, length in enumerate(x.shape[2:]):  # the grid lists the last axis first
        unit = unsqueeze(take(widened(grid), constant(-1 - axis), -1), 1) + 1
        position = (unit * (length - 1) if align_corners else unit * length - 1) * 0.5
        pixels, weights = _taps(position, mode)
        axes.append(_Taps(_padded(pixels, length, padding_mode, align_corners), weights))
    terms = _weighted_pixels(x, [0, 1], axes, (*x.shape[:2], *grid.shape[1:-1]))
    return cast(combine(Tensor.__add__, terms), x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = read_sizes(size)
    rank = len(shape) - 2
    if rank < 1 or theta.shape != (shape[0], rank, rank + 1):
        raise ModelError(f"matrices of {list(theta.shape)} do not fit images of {shape}")
    matrices = unsqueeze(widened(theta), *range(1, rank + 1))
    grid = take(matrices, constant(rank), -1)
    for axis, length in enumerate(shape[2:]):
        pixels = cast(iota(length, INT32, trailing=rank - axis), grid.dtype)
        unit = 2 * pixels / larger(length - 1, 1) if align_corners else (2 * pixels + 1) / length
        grid = grid + (unit - 1) * take(matrices, constant(rank - 1 - axis), -1)
    return cast(grid, theta.dtype)


class _Bins(NamedTuple):
    """How regions are divided along one axis, as [regions, 1, 1, 1, 1, 1]."""

    start: Tensor
    size: Tensor
    samples: Tensor


def _bins(
    rois: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> list[_Bins]:
    modes = ("half_pixel", "output_half_pixel")
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, modes)
    check_choice("mode", mode, ("avg", "max"))
    check_least(1, output_height=output_height, output_width=output_width)
    check_least(0, sampling_ratio=sampling_ratio)
    if rois.rank != 2 or rois.shape[1] != 4:
        raise ModelError(f"the regions must be [count, 4], not {list(rois.shape)}")
    is_centered = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = unsqueeze(widened(rois), 2, 3, 4, 5) * spatial_scale - (0.5 if is_centered else 0)
    result = []
    for column, count in ((1, output_height), (0, output_width)):
        start = narrow(corners, 1, column, 1)
        extent = narrow(corners, 1, column + 2, 1) - start
        size = apply("exact_div", extent if is_centered else maximum(extent, 1), count)
        samples = full((), sampling_ratio, size.dtype) if sampling_ratio else apply("ceil", size)
        result.append(_Bins(start, size, samples))
    return result


def _most_samples(x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Any) -> Tensor:
    counts = [reshape(bins.samples, [bins.samples.size]) for bins in _bins(rois, **attributes)]
    most = concat([reduce("max", count, [0]) for count in counts], 0)
    return cast(clamp(most, 1, _FARTHEST), INT32)


@operator("RoiAlign", measure=_most_samples, like=_bins)
def roi_align(
    most: Tensor, x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Any
) -> Tensor:
    """Samples are laid out as [regions, channels, bin row, bin column, row, column]."""
    mode = attributes.get("mode", "avg")
    if x.rank != 4:
        raise ModelError(f"expected images, not the shape {list(x.shape)}")
    counts = [attributes.get(name, 1) for name in ("output_height", "output_width")]
    samples, (rows, columns) = read_sizes(most), _bins(rois, **attributes)
    if any(count > MAX_BIN_SAMPLES for count in samples):
        raise UnsupportedError(f"a bin is more than {MAX_BIN_SAMPLES:,} samples wide")
    axes, is_inside, is_used = [], constant(True, BOOL), constant(True, BOOL)
    for axis, bins in enumerate((rows, columns)):
        bin_ = cast(iota(counts[axis], INT32, trailing=3 - axis), bins.size.dtype)
        sample = cast(iota(samples[axis], INT32, trailing=1 - axis), bins.size.dtype)
        within = (sample + 0.5) * bins.size / maximum(bins.samples, 1)
        position, length = bins.start + bin_ * bins.size + within, x.shape[2 + axis]
        is_inside = is_inside & (position >= -1) & (position <= length)
        is_used = is_used & (sample < bins.samples)
        axes.append(_taps(clamp(position, 0, length - 1)))
    images = reshape(batch_indices, [rois.shape[0], 1, 1, 1, 1, 1])
    terms = _weighted_pixels(x, [images, 1], axes, (rois.shape[0], x.shape[1], *counts, *samples))
    if mode == "avg":
        values = where(is_inside & is_used, combine(Tensor.__add__, terms), 0)
        result = reduce("add", values, [4, 5]) / maximum(rows.samples * columns.samples, 1)
    else:  # ONNX takes the largest term of each interpolation, not their sum
        values = where(is_used, where(is_inside, combine(maximum, terms), 0), -math.inf)
        result = where((rows.samples > 0) & (columns.samples > 0), reduce("max", values, [4, 5]), 0)
    return cast(squeeze(result, 4, 5), x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """Pools rows and then columns, each as the largest of a whole line, masked to the bin."""
    pooled_shape = entries("pooled_shape", pooled_shape, 2, 1)
    if x.rank != 4 or rois.rank != 2 or rois.shape[1] != 5:
        raise ModelError(f"regions of {list(rois.shape)} do not fit images of {list(x.shape)}")
    scaled = reshape(widened(rois), [rois.shape[0], 5, 1, 1, 1, 1]) * spatial_scale
    corners = apply("floor", abs(scaled) + 0.5) * apply("sign", scaled)
    result = take(x, cast(take(rois, constant(0), 1), INT32), 0)
    for count, column in zip(pooled_shape, (2, 1), strict=True):
        first, last = (take(corners, constant(i), 1) for i in (column, column + 2))
        size = apply("exact_div", maximum(last - first + 1, 1), count)
        bins = cast(iota(count, INT32, trailing=1), size.dtype)
        offsets = cast(iota(result.shape[2], INT32), size.dtype) - first
        start, end = apply("floor", bins * size), apply("ceil", (bins + 1) * size)
        lines = unsqueeze(move_axis(result, 2, 3), 3)
        inside = where((offsets >= start) & (offsets < end), lines, -math.inf)
        result = squeeze(reduce("max", inside, [4]), 4)
    return where(equal(result, -math.inf), 0, result)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Samples are laid out as [batch, offset groups, channels in each, *kernel, *output]."""
    check_window(kernel_shape, "NOTSET", dilations, pads, strides)
    check_least(1, group=group, offset_group=offset_group)
    kernel = weights.shape[2:]
    geometry = window_geometry(x.shape, kernel, "NOTSET", dilations, pads, strides)
    batch, channels, *lengths = x.shape
    if channels != weights.shape[1] * group:
        raise ModelError(f"weights of {list(weights.shape)} in {group} groups do not fit the input")
    rank, output = len(kernel), geometry.output(x.shape[2:])
    leading = (batch, offset_group, channels // offset_group)
    offsets = reshape(widened(offsets), [batch, offset_group, 1, *kernel, rank, *output])
    axes = []
    for i in range(rank):
        taps = iota(kernel[i], INT32, trailing=2 * rank - 1 - i) * geometry.dilations[i]
        starts = iota(output[i], INT32, trailing=rank - 1 - i) * geometry.strides[i]
        regular = cast(starts + taps - geometry.before[i], offsets.dtype)
        axes.append(_taps(regular + take(offsets, constant(i), 3 + rank)))
    grouped = reshape(x, [*leading, *lengths])
    terms = _weighted_pixels(grouped, [0, 1, 2], axes, (*leading, *kernel, *output))
    samples = cast(combine(Tensor.__add__, terms), x.dtype)
    if mask is not None:
        samples = samples * reshape(mask, [batch, offset_group, 1, *kernel, *output])
    depth = product(weights.shape[1:])
    columns = reshape(samples, [batch, group, depth, product(output)])
    result = matmul(reshape(weights, [group, weights.shape[0] // group, depth]), columns)
    result = reshape(result, [batch, weights.shape[0], *output])
    return result if bias is None else result + per_channel(bias, result)


@operator("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Each pixel sums the taps that fall on it, as [batch, channels, *block, *image]."""
    check_window((), "NOTSET", dilations, pads, strides)
    check_rank(x, 3)
    image, block = read_sizes(image_shape), read_ints(block_shape)
    geometry = window_geometry((*x.shape[:2], *image), block, "NOTSET", dilations, pads, strides)
    rank, leading = len(block), (x.shape[0], x.shape[1] // math.prod(block))
    blocks = reshape(x, [*leading, *block, *geometry.output(tuple(image))])
    indices = []
    for i, stride in enumerate(geometry.strides):
        taps = iota(block[i], INT32, trailing=2 * rank - 1 - i) * geometry.dilations[i]
        starts = iota(image[i], INT32, trailing=rank - 1 - i) + geometry.before[i] - taps
        indices.append(where(equal(starts % stride, 0), starts / stride, -1))
    blocks, indices = _framed(blocks, indices)
    values = lookup(blocks, [*range(2 + rank), *indices], (*leading, *block, *image))
    return reshape(reduce("add", values, range(2, 2 + rank)), [*leading, *image])
