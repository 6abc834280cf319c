"""Which constants may be stored in half precision."""

import numpy as np

from onnx2gpu_runtime.plan import Array

LARGEST_HALF = float(np.finfo(np.float16).max)
MAX_GAIN = 1024
"""A factor up to this leaves what underflows at 3e-8 negligible beside results of about 1."""
SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_FEW_ELEMENTS = 8
_CHUNK = 1 << 16


def survives_half(array: Array) -> bool:
    """Tell whether float16 holds these floats with no more loss than its normal rounding.

    A few values on their own never do: they are epsilons and scales, whose error would not
    average out. Nor do those with a huge value: masks, and weights that magnify a tiny operand.
    """
    if array.dtype == np.float16:
        return True
    if array.size <= _FEW_ELEMENTS:
        return False
    values = array.ravel(order="K")
    squares = 0.0
    for start in range(0, values.size, _CHUNK):
        chunk = np.require(values[start : start + _CHUNK], requirements="A")
        if has_huge_value(chunk):
            return False
        chunk = chunk.astype(np.float32, copy=False)
        squares += float(np.einsum("i,i", chunk, chunk))
    # A subnormal is off by no more than the smallest normal number is. Beside a root mean square
    # of at least that number, this is ordinary rounding.
    return squares >= values.size * SMALLEST_NORMAL**2 or not values.any()


def has_huge_value(array: Array) -> bool:
    """NaN counts as one."""
    return not -MAX_GAIN <= float(array.min(initial=0)) <= float(array.max(initial=0)) <= MAX_GAIN


def has_tiny_channel(array: Array) -> bool:
    """Tell whether some row or column is not zero, but would be all subnormal in float16."""
    if not array.size:
        return False
    array = np.atleast_1d(array.squeeze())
    matrix = array.reshape(len(array), -1)
    peaks = np.concatenate([np.maximum(matrix.max(axis), -matrix.min(axis)) for axis in (0, 1)])
    return bool(((peaks > 0) & (peaks < SMALLEST_NORMAL)).any())
