"""Operators that read or change a shape, or make a tensor out of sizes."""

from collections.abc import Sequence

from onnx2gpu.graph import movement
from onnx2gpu.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, is_float
from onnx2gpu.graph.host import read_ints, read_sizes
from onnx2gpu.graph.movement import iota, normal_axis
from onnx2gpu.graph.sizes import Size, ceil_div, product, same
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, equal, expand, full, where
from onnx2gpu.importer.operators.arguments import (
    check_rank,
    element_type,
    on_host,
    scalar,
    widened,
)
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(list(x.shape[start:end]))


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return constant(x.size)


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    lengths = read_sizes(shape)
    for axis, length in enumerate(lengths):
        if not allowzero and length == 0:
            lengths[axis] = x.shape[normal_axis(axis, x.rank)]
    return movement.reshape(x, lengths)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normal_axis(axis, x.rank)
    return movement.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze_by_attributes(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    return movement.squeeze(x, *(axes or [i for i, length in enumerate(x.shape) if length == 1]))


@operator("Squeeze", since=13)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze_by_attributes(x, axes=() if axes is None else read_ints(axes))


@operator("Unsqueeze")
def unsqueeze_by_attributes(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return movement.unsqueeze(x, *axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return movement.unsqueeze(x, *read_ints(axes))


@operator("Expand")
def expand_to(x: Tensor, shape: Tensor) -> Tensor:
    return expand(x, read_sizes(shape))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    lengths = read_sizes(shape)
    return full(lengths, 0, FLOAT32) if value is None else expand(scalar(value), lengths)


@operator("Range")
def count(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (scalar(on_host(x)) for x in (start, limit, delta))
    if read_sizes(cast(equal(delta, 0), INT64)) != [0]:
        raise ModelError("delta is zero")
    if is_float(start.dtype):
        steps = (cast(limit, FLOAT64) - cast(start, FLOAT64)) / cast(delta, FLOAT64)
        (length,) = read_sizes(cast(apply("ceil", steps), INT64))
        counts = cast(iota(max(length, 0), INT32), widened(start).dtype)
        return cast(counts * widened(delta) + widened(start), start.dtype)
    first, end, step = (read_sizes(x)[0] for x in (start, limit, delta))
    length = ceil_div(end - first, step) if step > 0 else ceil_div(first - end, -step)
    # Plain counting needs no arithmetic, which some devices lack for int64.
    counts = iota(max(length, 0), start.dtype)
    counts = counts if same(step, 1) else counts * delta
    return counts if same(first, 0) else counts + start


def _diagonals(rows: Size, columns: Size) -> Tensor:
    """How far each element of a matrix lies above the main diagonal."""
    return cast(iota(columns, INT32) - iota(rows, INT32, trailing=1), INT64)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    result_type = x.dtype if dtype is None else element_type(dtype)
    if x.rank != 2:
        raise ModelError(f"expected a matrix, not the shape {list(x.shape)}")
    return cast(equal(_diagonals(*x.shape), k), result_type)


@operator("Trilu", "com.microsoft.Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    check_rank(x, 2)
    diagonals, edge = _diagonals(*x.shape[-2:]), 0 if k is None else scalar(k)
    return where(diagonals >= edge if upper else diagonals <= edge, x, 0)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (length,) = read_sizes(cast(scalar(on_host(depth)), INT64))
    if values.shape != (2,):
        raise ModelError(f"expected an off and an on value, not the shape {list(values.shape)}")
    axis = normal_axis(axis, indices.rank + 1)
    classes = iota(length, INT32, trailing=indices.rank - axis)
    chosen = movement.unsqueeze(cast(indices, INT64), axis)
    hot = equal(chosen, cast(classes, INT64)) | equal(chosen, cast(classes - length, INT64))
    return where(hot, movement.narrow(values, 0, 1, 1), movement.narrow(values, 0, 0, 1))
