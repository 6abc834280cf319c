"""Products of 8-bit codes, which integer matrix units sum exactly.

A model spells one as a product of decoded operands. That spelling is kept for the devices that lack
such units, and `rewrites/codes.py` chooses.
"""

from typing import NamedTuple

import numpy as np

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.convolution import Geometry
from onnx2gpu.graph.dtypes import (
    FLOAT32,
    INT32,
    DType,
    highest,
    is_code,
    is_computed_in_float32,
    lowest,
)
from onnx2gpu.graph.movement import View, reshape
from onnx2gpu.graph.sizes import Size, hint, product, same, same_shape
from onnx2gpu.graph.tensor import SMALL, Constant, Elementwise, Tensor, cast, constant

MAX_DEPTH = 2**31 // 255**2
"""A longer sum could overflow int32, which one of floats does not."""


class Coded(NamedTuple):
    """The tensor (codes - zero) * scale. Both parameters broadcast to the codes."""

    codes: Tensor
    zero: Tensor
    """Of the codes' type."""
    scale: Tensor | None = None

    def is_uniform_along(self, *axes: int) -> bool:
        """The axes count from the end."""
        parameters = [self.zero] if self.scale is None else [self.zero, self.scale]
        return all(same(x.shape[axis], 1) for x in parameters for axis in axes if -axis <= x.rank)


class Rounding(NamedTuple):
    """Quantises a number to its nearest count of steps, among the 256 from `low` on."""

    step: float
    low: float


class Decoded(Constant):
    """Codes that were few enough to be decoded at once."""

    def __init__(self, folded: Constant, source: Coded) -> None:
        super().__init__(folded.recipe, folded.steps)
        self.source = source


def remembering(
    x: Tensor, codes: Tensor, zero: Tensor | None, scale: Tensor | None = None
) -> Tensor:
    """`x`, which was decoded from these, in a form that `coded` recognises."""
    zero = constant(0, codes.dtype) if zero is None else zero
    if isinstance(x, Constant) and is_code(codes.dtype) and zero.dtype == codes.dtype:
        return Decoded(x, Coded(codes, zero, scale))
    return x


class CodeProduct(Tensor):
    """Its first input, which equals the sums of (a - a_zero) * (b - b_zero), times any scale.

    Those five are its other inputs. With a geometry it is a convolution, and the parameters have
    the result's axes. Otherwise it is `matmul`.
    """

    def __init__(
        self, spelled: Tensor, a: Coded, b: Coded, geometry: Geometry | None, groups: int
    ) -> None:
        scale = [] if a.scale is None or b.scale is None else [a.scale * b.scale]
        super().__init__(spelled.shape, spelled.dtype, spelled, *a[:2], *b[:2], *scale)
        self.geometry, self.groups = geometry, groups

    @property
    def a(self) -> Coded:
        return Coded(self.inputs[1], self.inputs[2])

    @property
    def b(self) -> Coded:
        return Coded(self.inputs[3], self.inputs[4])

    @property
    def in_steps(self) -> Tensor:
        """Its sums without their scale, as a float `matmul` of whole numbers."""
        return matmul(*(cast(x.codes, FLOAT32) - cast(x.zero, FLOAT32) for x in (self.a, self.b)))

    def scaled(self, sums: Tensor) -> Tensor:
        scale = self.inputs[5:]
        return cast(cast(sums, FLOAT32) * scale[0], self.dtype) if scale else sums


def coded(x: Tensor) -> Coded | None:
    """If `x` is decoded from 8-bit codes, those."""
    match x:
        case Decoded():
            return x.source
        case Elementwise(function="cast", inputs=(codes,)) if is_code(codes.dtype):
            is_exact = x.dtype == INT32 or is_computed_in_float32(x.dtype)
            return Coded(codes, constant(0, codes.dtype)) if is_exact else None
        case Elementwise(function="cast", inputs=(real,)) if is_computed_in_float32(real.dtype):
            return coded(real) if is_computed_in_float32(x.dtype) else None
        case Elementwise(function="sub", inputs=(Elementwise(function="cast") as wide, zero)):
            if is_code(wide.inputs[0].dtype) and (found := _unbroadcast(wide, x)):
                code = _as_code(zero, found.codes.dtype)
                return None if code is None else found._replace(zero=code)
        case Elementwise(function="mul", inputs=(steps, scale)) if is_computed_in_float32(x.dtype):
            if (found := _unbroadcast(steps, x)) and found.scale is None:
                return found._replace(scale=scale)
    return None


def _coded_through_views(x: Tensor) -> Coded | None:
    """Exporters may decode keys first, and split and transpose them afterwards."""
    if not isinstance(x, View):
        return coded(x)
    (source,) = x.inputs
    found = _coded_through_views(source)
    if not (found and found.is_uniform_along(*range(-source.rank, 0))):
        return None
    scale = None if found.scale is None else reshape(found.scale, [])
    return Coded(x.of(found.codes), reshape(found.zero, []), scale)


def unrounded(x: Coded) -> tuple[Tensor, Rounding] | None:
    """What `codes - zero` was quantised from, if with one constant scale and that zero point."""
    match x.codes:
        case Elementwise(function="cast", inputs=(Elementwise(function="add") as shifted,)):
            steps, offset = shifted.inputs
        case Elementwise(function="cast", inputs=(steps,)):
            offset = constant(0, INT32)
        case _:
            return None
    if not (isinstance(steps, Elementwise) and steps.function == "nearest_quotient"):
        return None
    step, low, added, zero = map(_number, (*steps.inputs[1:], offset, x.zero))
    if step is None or low is None or not added == zero == lowest(x.codes.dtype) - low:
        return None
    return steps.inputs[0], Rounding(step, low)


def _number(x: Tensor) -> float | None:
    return float(x.load().item()) if isinstance(x, Constant) and same(x.size, 1) else None


def _unbroadcast(x: Tensor, user: Tensor) -> Coded | None:
    is_step = isinstance(x, Elementwise) and x.function in ("cast", "sub")
    return coded(x) if is_step and same_shape(x.shape, user.shape) else None


def _as_code(zero: Tensor, dtype: DType) -> Tensor | None:
    """None unless the type is sure to hold it."""
    if isinstance(zero, Constant) and hint(zero.size) <= SMALL:
        values = zero.load().astype(np.float64)
        fits = values == np.clip(np.rint(values), lowest(dtype), highest(dtype))
        return cast(zero, dtype) if fits.all() else None
    is_cast = isinstance(zero, Elementwise) and zero.function == "cast"
    return zero.inputs[0] if is_cast and zero.inputs[0].dtype == dtype else None


def as_matmul_of_codes(result: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The result of `matmul`, marked if its operands are codes."""
    a, b = _coded_through_views(left), _coded_through_views(right)
    if not (a and b and min(left.rank, right.rank) > 1):
        return result
    if not (a.is_uniform_along(-1) and b.is_uniform_along(-2)):
        return result
    return _marked(result, a, b, left.shape[-1])


def as_convolution_of_codes(
    result: Tensor, x: Tensor, weights: Tensor, geometry: Geometry, groups: int
) -> Tensor:
    """The result of `convolve`, marked if its operands are codes, unless it is depthwise."""
    a, b = coded(x), coded(weights)
    if not (a and b) or (groups > 1 and same(weights.shape[1], 1)):
        return result
    if not (a.is_uniform_along(*range(-x.rank, 0)) and b.is_uniform_along(*range(1 - x.rank, 0))):
        return result

    def by_channel(parameter: Tensor) -> Tensor:
        return reshape(parameter, [parameter.size, *[1] * (x.rank - 2)])

    b = Coded(b.codes, by_channel(b.zero), None if b.scale is None else by_channel(b.scale))
    return _marked(result, a, b, product(weights.shape[1:]), geometry, groups)


def _marked(
    result: Tensor,
    a: Coded,
    b: Coded,
    depth: Size,
    geometry: Geometry | None = None,
    groups: int = 1,
) -> Tensor:
    if result.is_empty or a.codes.is_empty or same(depth, 1):
        return result
    if result.dtype == INT32:
        return CodeProduct(result, a, b, geometry, groups)
    if not depth <= MAX_DEPTH:
        return result
    a, b = (x._replace(scale=cast(_or_one(x.scale), FLOAT32)) for x in (a, b))
    return CodeProduct(result, a, b, geometry, groups)


def _or_one(scale: Tensor | None) -> Tensor:
    return constant(1, FLOAT32) if scale is None else scale
