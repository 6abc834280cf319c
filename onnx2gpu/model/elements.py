"""The element types that a model may use, and how constants of them lie in bytes."""

import math
from typing import Any

import numpy as np

from onnx2gpu.limits import MAX_RANK, check_limit
from onnx2gpu.model.stored import Bytes, FileRange, StoredArray, in_memory
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array

TYPE_NAMES = (
    *("float16", "float32", "float64", "bfloat16", "bool"),
    *("int4", "int8", "int16", "int32", "int64"),
    *("uint4", "uint8", "uint16", "uint32", "uint64"),
)
_ADDRESSABLE_ELEMENTS = 1 << 59
_SMALLEST_STORED_BYTES = 16 << 10
"""Smaller constants are read at once, as planning looks at them often."""


def dtype_named(name: str) -> np.dtype[Any]:
    """Raises `KeyError` unless it is one of `TYPE_NAMES`."""
    if name not in TYPE_NAMES:
        raise KeyError(name)
    if name in ("bfloat16", "int4", "uint4"):
        import ml_dtypes  # Only now, as it takes longer than all other imports together.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


def is_four_bit(dtype: np.dtype[Any]) -> bool:
    return dtype.name in ("int4", "uint4")


def is_any_float(dtype: np.dtype[Any]) -> bool:
    """Also those that a caller may feed and no model may use, such as the 8-bit ones."""
    return "float" in dtype.name


def widened(array: Array) -> Array:
    """The same values in one of NumPy's own types, for an array of a narrow one that it lacks."""
    return array.astype(np.float32 if is_any_float(array.dtype) else np.int8)


def byte_count(dtype: np.dtype[Any], shape: tuple[int, ...], what: str) -> int:
    """Return the size of a constant, if an array can have the shape that a file claims."""
    check_limit(len(shape), MAX_RANK, f"the rank of {what}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _ADDRESSABLE_ELEMENTS:
        raise ModelError(f"{what} has the impossible shape {shape}")
    count = math.prod(shape)
    return (count + 1) // 2 if is_four_bit(dtype) else count * dtype.itemsize


def array_view(
    raw: Bytes, dtype: np.dtype[Any], shape: tuple[int, ...], what: str
) -> Array | StoredArray:
    """View bytes as `Initializer.data`, which for 4-bit integers is a row of packed bytes."""
    needed = byte_count(dtype, shape, what)
    if len(raw) != needed:
        raise ModelError(
            f"{what} has {len(raw):,} bytes of data, but {dtype} {shape} takes {needed:,}"
        )
    if is_four_bit(dtype):
        dtype, shape = np.dtype(np.uint8), (needed,)
    if isinstance(raw, FileRange) and needed >= _SMALLEST_STORED_BYTES:
        return StoredArray(raw, dtype, shape)
    return np.frombuffer(in_memory(raw).toreadonly(), np.uint8).view(dtype).reshape(shape)


def bytes_view(array: Array | StoredArray) -> memoryview:
    """Return an array's bytes in row-major order, without a copy if they already lie so."""
    return np.asarray(array).ravel().view(np.uint8).data
