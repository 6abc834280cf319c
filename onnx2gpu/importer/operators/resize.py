"""Resize and Upsample.

Where an output pixel lies in the input is a ratio of integers, so that a pixel that falls
exactly between two others is rounded as the specification says, on every device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT32, INT32, INT64, highest, is_float, lowest
from onnx2gpu.graph.host import read_array, read_sizes
from onnx2gpu.graph.movement import (
    Iota,
    Repeat,
    iota,
    lookup,
    narrow,
    reindex,
    replaced,
    reshape,
    squeeze,
    take,
    unsqueeze,
)
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import Size, ceil_div, hint, larger, same, smaller
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, full, maximum, where
from onnx2gpu.importer.operators.arguments import check_choice, distinct_axes, scalar, widened
from onnx2gpu.importer.operators.arithmetic import clamp
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_MAX_DENOMINATOR = 1024
"""A float32 scale that is the rounding of a fraction this simple stands for that fraction."""
_MAX_EXACT = 2**29
"""Numerators below this can be doubled and rounded in 32 bits."""
_MAX_BLENDED_AXES = 3
"""Each doubles the lookups of a linear resize; more axes are filtered one after another."""
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", _CROP),
)
_POLICIES = ("stretch", "not_larger", "not_smaller")

_ROUNDINGS: dict[str, Callable[[Size], Size]] = {
    "floor": lambda divisor: 0,
    "ceil": lambda divisor: 2 * divisor - 1,
    "round_prefer_floor": lambda divisor: divisor - 1,
    "round_prefer_ceil": lambda divisor: divisor,
}
"""What to add to twice a numerator, so that dividing by twice the divisor rounds this way."""


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` to `new` pixels, at a scale of `up` / `down`."""

    index: int
    old: Size
    new: Size
    up: Size
    down: Size
    transform: str
    region: tuple[Tensor, Tensor] | None = None
    """The start and end of a crop, as parts of the axis."""

    def line(self) -> tuple[Size, Size, Size]:
        """Pixel i lies at (i * slope + offset) / divisor in the input."""
        up, down = self.up, self.down
        if self.transform in ("align_corners", "pytorch_half_pixel") and self.new <= 1:
            return 0, 0, 1
        return {
            "asymmetric": (down, 0, up),
            "align_corners": (self.old - 1, 0, self.new - 1),
            "half_pixel": (2 * down, down - up, 2 * up),
            "pytorch_half_pixel": (2 * down, down - up, 2 * up),
            "half_pixel_symmetric": (2 * down, (self.old - 1) * up - (self.new - 1) * down, 2 * up),
            "tf_half_pixel_for_nn": (2 * down, down, 2 * up),
        }[self.transform]

    def is_exact(self) -> bool:
        if self.region is not None:
            return False
        slope, _, divisor = self.line()
        return slope * (self.new + 1) + divisor < _MAX_EXACT

    def ratio(self, trailing: int) -> tuple[Tensor, Size]:
        """The numerators of all positions, and their divisor."""
        # Not `iota`, whose short results are constants: they would fold to a formula a pixel.
        pixels = reshape(Iota([self.new], INT32), [self.new, *[1] * trailing])
        if self.region is None:
            slope, offset, divisor = self.line()
            return cast(pixels, INT32 if self.is_exact() else FLOAT32) * slope + offset, divisor
        start, end = self.region
        steps, divisor = (pixels, self.new - 1) if self.new > 1 else (pixels + 1, 2)
        return (start * divisor + cast(steps, FLOAT32) * (end - start)) * (self.old - 1), divisor

    def positions(self, trailing: int) -> tuple[Tensor, Tensor]:
        """The input pixel at or before each position, and how far past it the position lies."""
        numerators, divisor = self.ratio(trailing)
        whole, rest = _divide(numerators, divisor)
        return whole, cast(rest, FLOAT32) / divisor

    def clamped(self, pixels: Tensor) -> Tensor:
        return clamp(pixels, 0, self.old - 1)


def _divide(numerators: Tensor, divisor: Size) -> tuple[Tensor, Tensor]:
    """Floor division and its remainder. GPUs divide floats inexactly, hence the rounding."""
    rest = numerators % divisor
    whole = (numerators - rest) / divisor
    return cast(apply("round", whole), INT32) if is_float(whole.dtype) else whole, rest


def _by_scale(length: Size, scale: float) -> tuple[Size, Size, Size]:
    """The new length, and the scale as a numerator and a denominator."""
    if not 0 < scale < math.inf:
        raise ModelError(f"a scale must be positive, not {scale}")
    simple = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    up, down = (simple if np.float32(simple) == scale else Fraction(scale)).as_integer_ratio()
    if simple == scale:
        return length * up // down, up, down
    # The product is rounded to float32 first, as in ONNX Runtime and ONNX's shape inference.
    return read_sizes(cast(full((), length, FLOAT32) * scale, INT64))[0], up, down


def _lowest_terms(up: Size, down: Size) -> tuple[Size, Size]:
    """Cancel what the formulas have in common. Equal values count as an unchanged axis."""
    if hint(up) == hint(down) and up == down:
        return 1, 1
    if hint(down) == 0:
        raise ModelError("cannot resize an empty axis")
    top, bottom = Fraction(hint(up), hint(down)).as_integer_ratio()
    return (top, bottom) if same(up * bottom, down * top) else (up, down)


def _by_sizes(old: list[Size], sizes: list[Size], policy: str) -> list[tuple[Size, Size, Size]]:
    scales = [_lowest_terms(size, length) for size, length in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return [(size, *scale) for size, scale in zip(sizes, scales, strict=True)]
    up, down = scales[0]
    for other_up, other_down in scales[1:]:
        if (other_up * down < up * other_down) == (policy == "not_larger"):
            up, down = other_up, other_down
    return [((2 * up * length + down) // (2 * down), up, down) for length in old]


def _nearest(x: Tensor, axis: _Axis, rounding: str) -> Tensor:
    if not axis.is_exact():
        numerators, divisor = axis.ratio(trailing=0)
        whole, rest = _divide(numerators, divisor)
        rounds_up = {
            "floor": rest >= divisor,
            "ceil": rest > 0,
            "round_prefer_floor": rest * 2 > divisor,
            "round_prefer_ceil": rest * 2 >= divisor,
        }[rounding]
        return take(x, axis.clamped(whole + cast(rounds_up, INT32)), axis.index)
    slope, offset, divisor = axis.line()

    def numerator(pixel: Size) -> Size:
        return 2 * (pixel * slope + offset) + _ROUNDINGS[rounding](divisor)

    def source(pixel: Size) -> Size:
        return smaller(larger(numerator(pixel), 0) // (2 * divisor), axis.old - 1)

    if (
        isinstance(count := axis.up, int)
        and same(slope * count, divisor)
        and same(axis.old * count, axis.new)
        and all(same(numerator(pixel) // (2 * divisor), 0) for pixel in (0, count - 1))
    ):
        return Repeat(x, axis.index, count)
    shape = replaced(x.shape, axis.index, axis.new)
    return reindex(x, shape, lambda p: replaced(p, axis.index, source(p[axis.index])))


def _blend(x: Tensor, axes: Sequence[_Axis], shape: Sequence[Size]) -> Tensor:
    """Interpolate linearly between the corners of each pixel's cell, all read from `x`."""
    cells = []
    for axis in axes:
        whole, part = axis.positions(trailing=x.rank - axis.index - 1)
        cells.append((axis.index, axis.clamped(whole), axis.clamped(whole + 1), part))

    def between(corner: dict[int, Tensor]) -> Tensor:
        if len(corner) == len(cells):
            return widened(lookup(x, [corner.get(i, i) for i in range(x.rank)], shape))
        index, low, high, part = cells[len(corner)]
        first, second = between({**corner, index: low}), between({**corner, index: high})
        weight = cast(part, first.dtype)
        return first * (1 - weight) + second * weight

    return between({})


def _triangle(distance: Tensor) -> Tensor:
    return maximum(1 - distance, 0)


def cubic(a: float, distance: Tensor) -> Tensor:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _filter(
    x: Tensor,
    axis: _Axis,
    kernel: Callable[[Tensor], Tensor],
    radius: int,
    antialias: int,
    exclude_outside: int,
) -> Tensor:
    """Weigh the pixels around each position by their distance, along an axis of taps."""
    stretched = antialias and axis.up < axis.down
    reach = ceil_div(radius * axis.down, axis.up) if stretched else radius
    trailing, tap_axis = x.rank - axis.index - 1, axis.index + 1
    whole, part = axis.positions(trailing=1)
    offsets = iota(2 * reach, INT32) - (reach - 1)
    pixels, distances = whole + offsets, abs(cast(offsets, FLOAT32) - part)
    weights = kernel(distances * axis.up / axis.down if stretched else distances)
    if exclude_outside:
        weights = where((pixels >= 0) & (pixels < axis.old), weights, 0)
    if stretched or exclude_outside:
        weights = weights / reduce("add", weights, [1])
    taps = widened(take(x, axis.clamped(pixels), axis.index))
    weights = unsqueeze(cast(weights, taps.dtype), *range(2, 2 + trailing))
    return squeeze(reduce("add", taps * weights, [tap_axis]), tap_axis)


def _plan_axes(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    indices: list[int],
    transform: str,
    policy: str,
) -> list[_Axis]:
    """The axes that change."""
    given = [values for values in (scales, sizes) if values is not None and not values.is_empty]
    if len(given) != 1 or given[0].shape != (len(indices),):
        raise ModelError(f"expected either {len(indices)} scales or {len(indices)} sizes")
    old = [x.shape[index] for index in indices]
    if given[0] is sizes:
        changes = _by_sizes(old, read_sizes(given[0]), policy)
    else:
        changes = list(map(_by_scale, old, map(float, read_array(given[0]))))
    regions: list[tuple[Tensor, Tensor] | None] = [None] * len(indices)
    if transform == _CROP:
        if roi is None or roi.shape != (2 * len(indices),):
            raise ModelError(f"{_CROP} needs a roi of {2 * len(indices)} numbers")
        bounds = [cast(scalar(narrow(roi, 0, i, 1)), FLOAT32) for i in range(2 * len(indices))]
        regions = list(zip(bounds[: len(indices)], bounds[len(indices) :], strict=True))
    return [
        _Axis(index, length, new, up, down, transform, region)
        for index, length, (new, up, down), region in zip(
            indices, old, changes, regions, strict=True
        )
        if region is not None or not same(up, down)
    ]


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = coordinate_transformation_mode
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    check_choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    check_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _POLICIES)
    indices = distinct_axes(axes or range(x.rank), x.rank)
    changed = _plan_axes(x, roi, scales, sizes, indices, transform, keep_aspect_ratio_policy)
    shape = x.shape
    for axis in changed:
        shape = replaced(shape, axis.index, axis.new)
    if not changed or any(length < 1 for length in shape):
        return full(shape, 0, x.dtype) if changed else x

    result = x
    if mode == "nearest":
        for axis in changed:
            result = _nearest(result, axis, nearest_mode)
    elif mode == "linear" and not antialias and len(changed) <= _MAX_BLENDED_AXES:
        result = _blend(x, changed, shape)
    else:
        kernel, radius = (partial(cubic, cubic_coeff_a), 2) if mode == "cubic" else (_triangle, 1)
        for axis in changed:
            result = _filter(result, axis, kernel, radius, antialias, exclude_outside)
    if is_float(result.dtype) and not is_float(x.dtype):
        result = clamp(apply("round", result), lowest(x.dtype), highest(x.dtype))
    result = cast(result, x.dtype)

    for axis in changed if transform == _CROP else ():
        numerators, divisor = axis.ratio(trailing=x.rank - axis.index - 1)
        outside = (numerators < 0) | (numerators > (axis.old - 1) * divisor)
        result = where(outside, extrapolation_value, result)
    return result


@operator("Resize")
@operator("Upsample", since=9)
def resize_from_corner(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """These versions leave coordinates and rounding open; this is ONNX Runtime's reading."""
    if mode != "nearest":
        return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    for axis in _plan_axes(x, None, scales, None, list(range(x.rank)), "asymmetric", "stretch"):
        x = _nearest(x, axis, "ceil" if axis.up < axis.down else "floor")
    return x


@operator("Upsample")
def upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return resize_from_corner(x, constant(list(scales), FLOAT32), mode=mode)
