"""GLSL for scalar types, literals and functions."""

import math

import numpy as np

from onnx2gpu.graph.dtypes import BOOL, FLOAT64, DType, is_float, is_integer
from onnx2gpu_runtime.errors import UnsupportedError

_OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "-{}",
    "not": "~{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "equal": "{} == {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "where": "{} ? {} : {}",
    "floor": "floor({})",
    "ceil": "ceil({})",
    "round": "roundEven({})",
    "sqrt": "sqrt({})",
}
_ON_BOOLS = {
    "not": "!{}",
    "and": "{} && {}",
    "min": "{} && {}",
    "or": "{} || {}",
    "max": "{} || {}",
    "xor": "{} != {}",
}
_ON_FLOAT64 = {
    *_OPERATORS,
    *("abs", "sign", "div", "mod", "fmod", "min", "max", "isnan", "isinf", "hidden"),
    *("exp", "expm1", "log", "log1p", "sigmoid", "tanh"),
}
_CALLED_ON_64_BITS = {"add", "sub", "mul", "neg", "less", "less_equal"}
ON_WORD_PAIRS = {*_OPERATORS, "cast", "bitcast", "abs", "min", "max"}
"""What `int64.glsl` can do without the device's help."""
_CANNOT_WRAP = {"where", "min", "max", "and", "or", "xor", "mod", "fmod", "sign", "shift_right"}


def type_name(dtype: DType) -> str:
    """What values are computed in: nothing is narrower than 32 bits inside a shader."""
    if dtype == BOOL:
        return "bool"
    if is_float(dtype):
        return "double" if dtype == FLOAT64 else "float"
    if not is_integer(dtype):
        raise UnsupportedError(f"{dtype} is supported in weights, but not in inputs")
    name = "int" if dtype.kind == "i" else "uint"
    return f"{name}64_t" if dtype.itemsize == 8 else name


def is_long(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize == 8


def literal(number: float, dtype: DType) -> str:
    name = type_name(dtype)
    if name == "bool":
        return "true" if number else "false"
    if is_long(dtype):
        high, low = divmod(int(number) % 2**64, 2**32)
        return f"from_bits_{dtype.name}(uvec2({low}u, {high}u))"
    if is_integer(dtype):
        suffix = "u" if name == "uint" else ""
        if number < 0 and number == np.iinfo(dtype).min:  # its magnitude is no valid literal
            return f"({int(number) + 1}{suffix} - 1)"
        text = f"{int(number)}{suffix}"
    elif math.isfinite(number):
        text = f"{float(number)!r}lf" if name == "double" else f"{float(number):.9g}"
        text += "" if any(mark in text for mark in ".e") else ".0"
    else:
        text = f"{name}({'NAN' if math.isnan(number) else '-' * (number < 0) + 'INFINITY'})"
    return f"({text})" if text.startswith("-") else text


def call(function: str, dtype: DType, operand: DType, arguments: list[str]) -> str:
    """Apply a function whose last operand has the type `operand`, giving a `dtype`."""
    if function == "cast":
        return _cast(arguments[0], operand, dtype)
    if function == "round_cast":
        return f"round_to_{dtype.name}({arguments[0]})"
    if function == "bitcast":
        bits = f"to_bits_{operand.name}({arguments[0]})"
        return f"from_bits_{dtype.name}({bits})"
    if operand == FLOAT64 and function not in _ON_FLOAT64:
        raise UnsupportedError(f"{function} of float64 is not supported: Vulkan has none")
    if operand == BOOL and function in _ON_BOOLS:
        return _ON_BOOLS[function].format(*arguments)
    if function.startswith("shift"):
        arguments = [*arguments, str(8 * dtype.itemsize)]
    if function in _OPERATORS and not (is_long(operand) and function in _CALLED_ON_64_BITS):
        text = _OPERATORS[function].format(*arguments)
    else:
        text = f"op_{function}({', '.join(arguments)})"
    return text if function in _CANNOT_WRAP else _wrapped(text, dtype)


def _cast(text: str, source: DType, target: DType) -> str:
    if is_float(source) and is_integer(target) and target.itemsize < 4:
        text = f"int({text})"
    elif is_long(target):
        text = f"widened({text})"
    elif is_long(source) and is_float(target):
        text = f"to_{type_name(target)}({text})"
    elif is_long(source) and target == BOOL:
        text = f"{text} != {literal(0, source)}"
    text = f"{type_name(target)}({text})"
    return _wrapped(text, target)


def _wrapped(text: str, dtype: DType) -> str:
    if is_integer(dtype) and dtype.itemsize < 4:
        return f"bitfieldExtract({text}, 0, {8 * dtype.itemsize})"
    return text
