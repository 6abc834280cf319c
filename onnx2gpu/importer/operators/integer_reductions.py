"""Reductions of integers whose plain formulas would overflow, or lose digits in a float.

Each gives the exact result, rounded towards zero, and keeps the axes that it reduces.
"""

from collections.abc import Sequence

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT32, FLOAT64, INT64, highest
from onnx2gpu.graph.movement import normal_axis
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import product, same
from onnx2gpu.graph.tensor import Tensor, apply, cast, maximum, minimum, where

_LARGEST_REFINED_ROOTS = {FLOAT32: 2.0**33, FLOAT64: 2.0**55}
"""Below this, the square of an estimate of that type is wrong by less than 2**63."""
_NEWTON_STEPS = 2


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Sums quotients and remainders apart, as the terms' own sum may overflow."""
    count = product(x.shape[axis] for axis in {normal_axis(axis, x.rank) for axis in axes})
    if same(count, 0):
        return reduce("add", x, axes)
    if count * count > int(highest(x.dtype)):
        x = cast(x, INT64)
    remainders = reduce("add", apply("fmod", x, count), axes)
    whole = reduce("add", x / count, axes) + remainders / count
    rest = apply("fmod", remainders, count)
    return whole - cast((whole > 0) & (rest < 0), x.dtype) + cast((whole < 0) & (rest > 0), x.dtype)


def norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Estimates the Euclidean norm in floats, and refines that. It saturates, as ONNX Runtime's.

    The sum of squares may wrap around, but its difference from a nearby square is still right.
    """
    real = FLOAT64 if x.dtype.itemsize == INT64.itemsize else FLOAT32
    floats, longs = cast(x, real), cast(x, INT64)
    estimate = apply("sqrt", reduce("add", floats * floats, axes))
    squares = reduce("add", longs * longs, axes)
    limit, largest = _LARGEST_REFINED_ROOTS[real], highest(x.dtype)
    root = cast(minimum(estimate, limit), INT64)
    for _ in range(_NEWTON_STEPS):
        step = cast(squares - root * root, real) / maximum(2 * cast(root, real), 1)
        root = root + cast(apply("round", step), INT64)
    root = root - cast(squares - root * root < 0, INT64)
    refined = cast(minimum(root, min(largest, highest(INT64))), x.dtype)
    rough = where(estimate < largest, cast(estimate, x.dtype), largest)
    return where(estimate < limit, refined, rough)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Only the distances from the peak become floats. Unsigned, they cannot overflow."""
    peak = reduce("max", x, axes)
    if x.is_empty:
        return peak
    distances = cast(cast(peak - x, np.dtype(f"u{x.dtype.itemsize}")), FLOAT32)
    excess = apply("log", reduce("add", apply("exp", -distances), axes))
    whole = peak + cast(excess, x.dtype)
    has_fraction = apply("floor", excess) < excess
    return where(whole < peak, highest(x.dtype), whole + cast((whole < 0) & has_fraction, x.dtype))
