"""The functions of `scalars` on elements that are formulas, such as those of a shape."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from onnx2gpu.graph import scalars
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import INT64, DType, is_float, is_integer
from onnx2gpu.graph.sizes import Call, Expr

_EXACT: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "equal": lambda a, b: a == b,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "cast": lambda a: a,
}


def apply_to_sizes(function: str, dtype: DType, types: tuple[DType, ...], *values: Any) -> Any:
    """Apply a function to one element of each input, keeping a polynomial where there is one."""
    call = _scalar_function(function, dtype, types)
    if not any(isinstance(value, Expr) for value in values):
        return call(*values)
    if function == "copy":
        return values[0]
    if function == "where":
        return values[1] if values[0] else values[2]
    # Sizes fit in 32 bits; other numbers may wrap around, which polynomials do not.
    if (
        all(t.kind == "i" and t.itemsize >= 4 for t in types)
        and ((is_integer(dtype) and dtype in (INT64, np.int32)) or function in scalars.PREDICATES)
        and all(-(2**30) <= value <= 2**30 for value in values if function == "cast")
    ):
        if function in _EXACT:
            return _EXACT[function](*values)
        if function in ("div", "mod") and values[0] >= 0 and values[1] > 0:
            return values[0] // values[1] if function == "div" else values[0] % values[1]
    formulas = [value for value in values if isinstance(value, Expr)]
    fixed = tuple(None if isinstance(value, Expr) else value for value in values)
    return Call(_with_fixed(call, fixed), *formulas).expr


@cache
def _scalar_function(function: str, dtype: DType, types: tuple[DType, ...]) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        arrays = [np.asarray(value).astype(t) for value, t in zip(values, types, strict=True)]
        result = scalars.compute(function, dtype, *arrays)
        return float(result) if is_float(dtype) else int(result)

    call.__name__ = digest(function, dtype, types)  # formulas are hashed by their functions' names
    return call


@cache
def _with_fixed(call: Callable[..., Any], fixed: tuple[Any, ...]) -> Callable[..., Any]:
    """Cached, so that the same arithmetic on the same sizes gives the same formula."""

    def bound(*values: Any) -> Any:
        supplied = iter(values)
        return call(*(next(supplied) if value is None else value for value in fixed))

    bound.__name__ = digest(call.__name__, fixed)
    return bound
