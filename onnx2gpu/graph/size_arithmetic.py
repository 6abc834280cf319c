"""The functions of `scalars` on elements that are formulas, such as those of a shape."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2gpu.graph import scalars
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import INT32, INT64, DType, is_float
from onnx2gpu.graph.sizes import Call, Expr, Size, fit_in_32_bits

_COMPARISONS: dict[str, Callable[[Size, Size], bool]] = {
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
}
_POLYNOMIALS: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "cast": lambda a: a,
}
_DIVISIONS: dict[str, Callable[..., Size]] = {"div": operator.floordiv, "mod": operator.mod}
"""Python's agree with those of `scalars` where no operand is negative."""


@dataclass(frozen=True)
class ScalarFunction:
    """A function of `scalars` on Python's numbers. It wraps and rounds as its types do."""

    name: str
    dtype: DType
    types: tuple[DType, ...]
    fixed: tuple[Any, ...]
    """The operands, with None for each that a call supplies."""

    @property
    def __name__(self) -> str:
        """Formulas are hashed by their functions' names."""
        return digest(digest(self.name, self.dtype, self.types), self.fixed)

    def __call__(self, *values: Any) -> Any:
        supplied = iter(values)
        operands = (next(supplied) if value is None else value for value in self.fixed)
        arrays = [
            np.asarray(value).astype(t) for value, t in zip(operands, self.types, strict=True)
        ]
        result = scalars.compute(self.name, self.dtype, *arrays)
        return float(result) if is_float(self.dtype) else int(result)


def apply_to_sizes(function: str, dtype: DType, types: tuple[DType, ...], *values: Any) -> Any:
    """Apply a function to one element of each input, keeping a polynomial where there is one."""
    formulas = [value for value in values if isinstance(value, Expr)]
    if not formulas:
        return ScalarFunction(function, dtype, types, values)()
    if function == "copy":
        return values[0]
    if function == "where":
        return values[1] if values[0] else values[2]
    if all(t in (INT32, INT64) for t in types):
        if function in _COMPARISONS:
            return _COMPARISONS[function](*values)
        if dtype in (INT32, INT64) and (result := _polynomial(function, *values)) is not None:
            return result
    fixed = tuple(None if isinstance(value, Expr) else value for value in values)
    return Call(ScalarFunction(function, dtype, types, fixed), *formulas).expr


def _polynomial(function: str, *values: Size) -> Size | None:
    """Polynomials never wrap around, and shaders evaluate them in 32 bits, so they must fit."""
    if function in _POLYNOMIALS:
        result = _POLYNOMIALS[function](*values)
    elif function in _DIVISIONS and values[0] >= 0 and values[1] > 0:
        result = _DIVISIONS[function](*values)
    else:
        return None
    return result if fit_in_32_bits(*values, result) else None
