"""The element types that a model may use, and how constants of them lie in bytes."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from onnx2gpu.limits import MAX_RANK, check_limit
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array

DTYPES: dict[str, np.dtype[Any]] = {
    np.dtype(scalar).name: np.dtype(scalar)
    for scalar in (
        *(np.float16, np.float32, np.float64, ml_dtypes.bfloat16, np.bool_),
        *(ml_dtypes.int4, np.int8, np.int16, np.int32, np.int64),
        *(ml_dtypes.uint4, np.uint8, np.uint16, np.uint32, np.uint64),
    )
}
FOUR_BIT = (DTYPES["int4"], DTYPES["uint4"])
_ADDRESSABLE_ELEMENTS = 1 << 59


def byte_count(dtype: np.dtype[Any], shape: tuple[int, ...], what: str) -> int:
    """Return the size of a constant, if an array can have the shape that a file claims."""
    check_limit(len(shape), MAX_RANK, f"the rank of {what}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _ADDRESSABLE_ELEMENTS:
        raise ModelError(f"{what} has the impossible shape {shape}")
    count = math.prod(shape)
    return (count + 1) // 2 if dtype in FOUR_BIT else count * dtype.itemsize


def array_view(raw: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...], what: str) -> Array:
    """View bytes as `Initializer.data`, which for 4-bit integers is a row of packed bytes."""
    needed = byte_count(dtype, shape, what)
    if raw.nbytes != needed:
        raise ModelError(
            f"{what} has {raw.nbytes:,} bytes of data, but {dtype} {shape} takes {needed:,}"
        )
    data = np.frombuffer(raw.toreadonly(), np.uint8)
    return data if dtype in FOUR_BIT else data.view(dtype).reshape(shape)


def bytes_view(array: Array) -> memoryview:
    """Return an array's bytes in row-major order, without a copy if they already lie so."""
    return array.ravel().view(np.uint8).data
