"""Constant folding: the NumPy form of each primitive, and recipes that name those forms.

A recipe is plain data, so a stored plan can say how to make a weight without holding it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx2gpu.graph import scalars
from onnx2gpu.graph.dtypes import INT32, DType
from onnx2gpu.graph.size_arithmetic import apply_to_sizes
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array

Lengths = tuple[int, ...]

NOBODY = -1
"""Stands for the writer of a place that no update names."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute a known array."""

    key: str
    """Equal keys mean equal contents, in every trace of a model."""
    shape: Lengths
    dtype: DType
    operation: str
    """A key of `OPERATIONS`, whose function takes the parameters and then the inputs' arrays."""
    parameters: tuple[Any, ...]
    inputs: tuple["Recipe", ...] = ()

    def load(self) -> Array:
        arrays = (x.load() for x in self.inputs)
        result = OPERATIONS[self.operation](*self.parameters, *arrays)
        return np.asarray(result, self.dtype).reshape(self.shape)


def _elementwise(function: str, dtype: DType, shape: Lengths, *arrays: Array) -> Array:
    return np.broadcast_to(scalars.compute(function, dtype, *arrays), shape)


def _elementwise_on_sizes(
    function: str, dtype: DType, shape: Lengths, types: tuple[DType, ...], *arrays: Array
) -> Array:
    each = np.frompyfunc(partial(apply_to_sizes, function, dtype, types), len(arrays), 1)
    return np.broadcast_to(each(*arrays), shape)


def _narrow(axis: int, start: int, length: int, step: int, array: Array) -> Array:
    stop = start + length * step
    return array[(*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step))]


def _lookup(
    followed: tuple[int | None, ...], shape: Lengths, array: Array, *indices: Array
) -> Array:
    grid, given = np.indices(shape, sparse=True), iter(indices)
    index = [next(given).astype(int) if axis is None else grid[axis] for axis in followed]
    for positions, length in zip(index, array.shape, strict=True):
        for bad in positions[(positions < -length) | (positions >= length)][:1]:
            raise ModelError(f"index {bad} is out of range for an axis of length {length}")
    return np.broadcast_to(np.asarray(array[tuple(index)], array.dtype), shape)


def _reduce(combiner: str, dtype: DType, axes: Lengths, array: Array) -> Any:
    ufunc = scalars.FUNCTIONS[combiner]
    assert isinstance(ufunc, np.ufunc)
    return ufunc.reduce(array, axes, keepdims=True)


def _reduce_sizes(combiner: str, dtype: DType, axes: Lengths, array: Array) -> Any:
    combine = partial(apply_to_sizes, combiner, dtype, (dtype, dtype))
    ufunc = np.frompyfunc(combine, 2, 1, identity=None)  # which lets it reduce several axes
    return ufunc.reduce(array, axes, keepdims=True)


def _last_writer(axis: int, shape: Lengths, targets: Array) -> Array:
    found = np.full(shape, NOBODY, INT32)
    position = np.nonzero((targets >= 0) & (targets < shape[axis]))
    place = (*position[:axis], targets[position], *position[axis + 1 :])
    np.maximum.at(found, place, position[axis].astype(INT32))
    return found


def _weigh_columns(matrix: Array, factors: Array) -> Any:
    # Unlike BLAS, it adds in the same order with any number of threads.
    return np.einsum("nk,k", matrix, np.broadcast_to(factors, matrix.shape[1:]))


def _sum_rows_in_half(matrix: Array) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        return matrix.astype(np.float16).sum(1, np.float64)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "stored": np.asarray,
    "elementwise": _elementwise,
    "elementwise on sizes": _elementwise_on_sizes,
    "reshape": lambda shape, array: array.reshape(shape),
    "transpose": lambda axes, array: array.transpose(axes),
    "narrow": _narrow,
    "pad": lambda widths, array, fill: np.pad(array, widths, constant_values=fill),
    "concat": lambda axis, *arrays: np.concatenate(arrays, axis),
    "lookup": _lookup,
    "reduce": _reduce,
    "reduce sizes": _reduce_sizes,
    "last writer": _last_writer,
    "scale columns": lambda matrix, gains: matrix * gains,
    "weigh columns": _weigh_columns,
    "sum rows in half": _sum_rows_in_half,
    "words": lambda array: np.ascontiguousarray(array).view("<u4"),
}
"""Those that shape arithmetic can reach work on object arrays of formulas too."""
