"""What a shader must watch when it rounds a value to half precision (see `status.glsl`)."""

import math
from dataclasses import replace
from typing import NamedTuple

from onnx2gpu.graph.dtypes import FLOAT16, is_float
from onnx2gpu.graph.half import LARGEST_HALF, SMALLEST_NORMAL
from onnx2gpu.graph.sizes import Expr
from onnx2gpu.planner.values import Apply, Load, Number, Select, Value

_MAX_DEPTH = 4
_MAX_GATE = 8
"""A hard sigmoid is often spelled as a clip to 6, with the division after the product."""


class Watch(NamedTuple):
    value: Value
    overflow: bool
    underflow: bool


def watch_for(value: Value) -> Watch | None:
    """None if the value can neither overflow nor underflow.

    Activations make zeros and tiny numbers out of ordinary ones, which is no underflow. So what
    is watched is their argument, which is at least as large.
    """
    witness = _before_activation(value)
    if _is_harmless(witness):
        return None
    low, high = _bounds(value, _MAX_DEPTH)
    overflow = low < -LARGEST_HALF or high > LARGEST_HALF
    return Watch(witness, overflow, underflow=not _is_softmax(witness))


def _is_harmless(value: Value) -> bool:
    """Whether it has been rounded before, or is a gate, which is tiny where it is shut."""
    match value:
        case Select():
            return all(map(_is_harmless, value.operands))
        case Load():
            return value.storage.dtype == FLOAT16
        case Apply(function="round_cast"):
            return value.dtype == FLOAT16
        case Apply(function="sigmoid"):
            return True
    return _is_ordinary(_number(value))


def _is_softmax(value: Value) -> bool:
    match value:
        case Select():
            return any(map(_is_softmax, value.operands))
        case Apply(function="mul" | "div", arguments=(Apply(function="exp"), total)):
            return not isinstance(total, Number)
    return False


def _before_activation(value: Value) -> Value:
    argument, factor = _scaled_argument(value, 2 * _MAX_DEPTH)
    if math.isclose(factor, 1, rel_tol=1e-6):
        return argument
    return Apply(value.dtype, "mul", (argument, Number(value.dtype, factor)))


def _scaled_argument(value: Value, depth: int) -> tuple[Value, float]:
    """A value and a factor, whose product is this one with its clips and gates wide open."""
    if isinstance(value, Select):
        inside, outside = map(_before_activation, value.operands)
        is_same = (inside, outside) == value.operands
        return value if is_same else replace(value, inside=inside, outside=outside), 1
    if not isinstance(value, Apply) or not depth:
        return value, 1
    name, first, last = value.function, value.arguments[0], value.arguments[-1]
    if name == "cast" and is_float(first.dtype) and first.dtype.itemsize <= 4:
        return _scaled_argument(first, depth - 1)
    for x, other in [(first, last), *[(last, first)] * (name != "div")]:
        number = _number(other)
        if name in ("min", "max") and _is_ordinary(number):
            return _scaled_argument(x, depth - 1)
        if name in ("mul", "div") and number and math.isfinite(number):
            argument, factor = _scaled_argument(x, depth - 1)
            if argument is not x:
                return argument, factor * number if name == "mul" else factor / number
        elif name == "mul" and isinstance(other, Apply):
            low, high = _bounds(other, _MAX_DEPTH)
            if low == 0 < high <= _MAX_GATE:
                argument, factor = _scaled_argument(x, depth - 1)
                return argument, factor * high
    return value, 1


def _number(value: Value) -> float | None:
    is_known = isinstance(value, Number) and not isinstance(value.number, Expr)
    return float(value.number) if isinstance(value, Number) and is_known else None


def _is_ordinary(number: float | None) -> bool:
    return number is not None and (not number or SMALLEST_NORMAL <= abs(number) <= LARGEST_HALF)


def _bounds(value: Value, depth: int) -> tuple[float, float]:
    """Of whatever is not NaN."""
    if (number := _number(value)) is not None and not math.isnan(number):
        return number, number
    match value:
        case Apply(function="sigmoid"):
            return 0, 1
        case Apply(function="tanh" | "erf"):
            return -1, 1
        case Apply(function="erf_plus_one"):
            return 0, 2
        case Select() if depth:
            lows, highs = zip(*(_bounds(x, depth - 1) for x in value.operands), strict=True)
            return min(lows), max(highs)
        case Apply(function="min" | "max" | "add" | "mul" as name) if depth:
            (a, b), (c, d) = (_bounds(x, depth - 1) for x in value.arguments)
            if name in ("min", "max"):
                return (min(a, c), min(b, d)) if name == "min" else (max(a, c), max(b, d))
            if all(map(math.isfinite, (a, b, c, d))):
                ends = (a + c, b + d) if name == "add" else (a * c, a * d, b * c, b * d)
                return min(ends), max(ends)
    return -math.inf, math.inf
