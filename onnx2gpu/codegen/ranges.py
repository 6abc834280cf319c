"""Which values cannot overflow half precision, and so need no check when they are stored."""

import math

from onnx2gpu.graph.dtypes import FLOAT16
from onnx2gpu.graph.half import LARGEST_HALF
from onnx2gpu.graph.sizes import Expr
from onnx2gpu.planner.values import Apply, Load, Number, Select, Value

_MAX_DEPTH = 4


def fits_half(value: Value) -> bool:
    if isinstance(value, Select):
        return all(map(fits_half, value.operands))
    if isinstance(value, Load):
        return value.storage.dtype == FLOAT16
    low, high = _bounds(value, _MAX_DEPTH)
    return low >= -LARGEST_HALF and high <= LARGEST_HALF


def _bounds(value: Value, depth: int) -> tuple[float, float]:
    """Of whatever is not NaN."""
    match value:
        case Number(number=number) if not isinstance(number, Expr) and not math.isnan(number):
            return number, number
        case Apply(function="sigmoid" | "tanh"):
            return -1, 1
        case Apply(function="min" | "max" as name) if depth:
            lows, highs = zip(*(_bounds(x, depth - 1) for x in value.arguments), strict=True)
            return (min(lows), min(highs)) if name == "min" else (max(lows), max(highs))
    return -math.inf, math.inf
