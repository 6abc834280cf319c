"""Pooling over sliding windows."""

from collections.abc import Sequence
from dataclasses import replace

from onnx2gpu.graph.convolution import Geometry, pool, windows
from onnx2gpu.graph.dtypes import INT32, INT64, DType, highest, is_float, lowest
from onnx2gpu.graph.movement import iota, reshape, unsqueeze
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import Shape, Size, product, same, smaller
from onnx2gpu.graph.tensor import Tensor, apply, cast, equal, full, maximum, minimum, where
from onnx2gpu.importer.operators.arguments import check_least, widened
from onnx2gpu.importer.operators.geometry import SAME, check_window, window_geometry
from onnx2gpu.importer.operators.reductions import lp_norm
from onnx2gpu.importer.registry import operator


def _rounded(geometry: Geometry, ceil_mode: int, auto_pad: str) -> Geometry:
    """In ceil mode, pad for one more window, unless it would start in the padding."""
    if not ceil_mode or auto_pad in SAME:
        return geometry
    axes = zip(geometry.after, geometry.strides, geometry.spans, strict=True)
    return replace(geometry, after=[smaller(b + stride - 1, span - 1) for b, stride, span in axes])


def _positions_of(peaks: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
    """Where in the flattened input each window first holds its peak."""
    taps = range(x.rank, 2 * x.rank - 2)
    values, nowhere = windows(x, geometry, lowest(x.dtype)), highest(INT32)
    hits = equal(values, unsqueeze(peaks, *taps))
    if is_float(x.dtype):
        hits = hits | apply("isnan", values)
    positions = windows(reshape(iota(x.size, INT32), x.shape), geometry, nowhere)
    return reshape(reduce("min", where(hits, positions, nowhere), taps), peaks.shape)


def _column_major(positions: Tensor, lengths: Shape) -> Tensor:
    """Reverse the order in which the spatial axes count."""
    result = positions / product(lengths)
    for length in reversed(lengths):
        result, positions = result * length + positions % length, positions / length
    return result


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    output_count: int,
) -> tuple[Tensor, ...]:
    check_window(kernel_shape, auto_pad, dilations, pads, strides)
    geometry = window_geometry(x.shape, kernel_shape, auto_pad, dilations, pads, strides)
    geometry = _rounded(geometry, ceil_mode, auto_pad)
    peaks = pool("max", x, geometry)
    if output_count == 1:
        return (peaks,)
    positions = _positions_of(peaks, x, geometry)
    return peaks, cast(_column_major(positions, x.shape[2:]) if storage_order else positions, INT64)


def _tap_counts(geometry: Geometry, lengths: Shape, counted: Geometry, dtype: DType) -> Tensor:
    """How many taps of each window lie in the input or in the padding of `counted`."""
    counts = full((), 1, dtype)
    for i, outputs in enumerate(geometry.output(lengths)):
        kernel, dilation = geometry.kernel[i], geometry.dilations[i]
        skipped: Size = geometry.before[i] - counted.before[i]
        if same(skipped, 0) and same(geometry.after[i], counted.after[i]):
            counts = counts * kernel
            continue
        starts = iota(outputs, INT32, trailing=len(lengths) - i - 1) * geometry.strides[i]
        first, end = (
            minimum(maximum(edge + dilation - 1 - starts, 0) / dilation, kernel)
            for edge in (skipped, geometry.before[i] + lengths[i] + counted.after[i])
        )
        counts = counts * cast(maximum(end - first, 1), dtype)
    return counts


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    check_window(kernel_shape, auto_pad, dilations, pads, strides)
    declared = window_geometry(x.shape, kernel_shape, auto_pad, dilations, pads, strides)
    geometry = _rounded(declared, ceil_mode, auto_pad)
    counted = declared if count_include_pad else window_geometry(x.shape, kernel_shape)
    totals = widened(pool("add", x, geometry))
    return cast(totals * (1 / _tap_counts(geometry, x.shape[2:], counted, totals.dtype)), x.dtype)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: float = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    check_least(1, p=p)
    check_window(kernel_shape, auto_pad, dilations, pads, strides)
    geometry = window_geometry(x.shape, kernel_shape, auto_pad, dilations, pads, strides)
    geometry = _rounded(geometry, ceil_mode, auto_pad)
    return cast(lp_norm(x, p, lambda powers: pool("add", powers, geometry)), x.dtype)
