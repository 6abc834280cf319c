"""Elementwise mathematics, logic, comparisons and casts."""

from collections.abc import Callable
from functools import partial, reduce

from onnx2gpu.graph.dtypes import BOOL, FLOAT32, DType, is_float, is_short_float
from onnx2gpu.graph.host import read_array
from onnx2gpu.graph.tensor import (
    Constant,
    Operand,
    Tensor,
    apply,
    cast,
    equal,
    expand,
    full,
    maximum,
    minimum,
    where,
)
from onnx2gpu.importer.operators.arguments import check_choice, element_type, scalar, widened
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_SAME_NAME = (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "IsNaN", "Not"),
    *("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_UNARY = {name: name.lower() for name in _SAME_NAME} | {"BitwiseNot": "not"}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less")},
    **{prefix + name: name.lower() for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
    "LessOrEqual": "less_equal",
}
_VARIADIC = {"Sum": "add", "Min": "min", "Max": "max"}

_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
}
_FLOAT_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    **_POWERS,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: 1 / apply("sqrt", x),
    -1: lambda x: 1 / x,
}
_TRUNCATION_MARGIN = 1 + 2**-20
"""Keeps an inexact power such as 9 ** 0.5 from falling just short of its integer."""


def _unary(function: str, x: Tensor) -> Tensor:
    return apply(function, x)


def _binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    return apply(function, a, b)


def _variadic(function: str, first: Tensor, *others: Tensor) -> Tensor:
    return reduce(partial(_binary, function), others, first)


for _table, _form in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _function in _table.items():
        operator(_name)(partial(_form, _function))


@operator("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    total = _variadic("add", widened(first), *map(widened, others))
    return cast(total / (1 + len(others)), first.dtype)


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return cast(apply("erf", widened(x)), x.dtype)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    found = apply("isinf", x)
    if not detect_negative:
        found = found & (x > 0)
    return found if detect_positive else found & (x < 0)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return apply("fmod" if fmod else "mod", a, b)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return apply(f"shift_{direction.lower()}", x, amount)


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, Constant) and exponent.size == 1:
        shortcuts = _FLOAT_POWERS if is_float(base.dtype) else _POWERS
        if shortcut := shortcuts.get(float(exponent.load().item())):
            return expand(shortcut(base), exponent.shape)
    wide = widened(base)
    if is_float(base.dtype):
        return cast(apply("pow", wide, cast(exponent, wide.dtype)), base.dtype)
    exact = apply("pow", base, cast(exponent, base.dtype))
    if not is_float(exponent.dtype):
        return exact
    inexact = apply("pow", wide, cast(exponent, wide.dtype)) * _TRUNCATION_MARGIN
    return where(equal(apply("floor", exponent), exponent), exact, cast(inexact, base.dtype))


def clamp(x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    """Where the bounds cross, the upper one wins."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@operator("Clip")
def clip_by_attributes(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return clamp(x, min, max)


@operator("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return clamp(x, None if low is None else scalar(low), None if high is None else scalar(high))


@operator("Where")
def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if condition.dtype != BOOL:
        raise ModelError(f"the condition must be bool, not {condition.dtype}")
    return where(condition, a, b)


# `saturate` and `round_mode` concern 8-bit floats alone, which `element_type` refuses.
@operator("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, element_type(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, like.dtype)


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if is_short_float(dtype) and x.dtype != dtype and x.dtype.itemsize > 1:
        return apply("round_cast", cast(x, FLOAT32), dtype=dtype)
    return cast(x, dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    return x if dtype == x.dtype else apply("bitcast", x, dtype=dtype)


@operator("Identity", takes_containers=True)
def identity(value: object) -> object:
    return value


@operator("Dropout")
def dropout_by_attributes(x: Tensor, *, ratio: float = 0.5, opset: int) -> tuple[Tensor, Tensor]:
    return x, full(x.shape, 1, BOOL if opset >= 10 else x.dtype)


@operator("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    is_training = training is not None and read_array(training).any()
    if is_training and (ratio is None or read_array(ratio).any()):
        raise UnsupportedError("Dropout in training mode is not supported")
    return x, full(x.shape, 1, BOOL)
