"""Operators that sort."""

from onnx2gpu.graph.dtypes import INT64
from onnx2gpu.graph.host import read_sizes
from onnx2gpu.graph.movement import normal_axis, take_along
from onnx2gpu.graph.sizes import hint
from onnx2gpu.graph.sorting import arg_sort
from onnx2gpu.graph.tensor import Tensor, cast, constant
from onnx2gpu.importer.operators.arguments import check_least, scalar
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    check_least(0, k=k)
    return top_k(x, constant(k), axis=axis)


@operator("TopK", since=10)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The results are in order whether or not `sorted` asks for that."""
    axis = normal_axis(axis, x.rank)
    (count,) = read_sizes(scalar(k))
    if not 0 <= count <= x.shape[axis]:
        raise ModelError(f"k is {hint(count)}, but the axis has {x.shape[axis]} elements")
    order = arg_sort(x, axis, count, descending=bool(largest))
    return take_along(x, order, axis), cast(order, INT64)
