"""New entries of a cache."""

from onnx2gpu.graph.caches import Append
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.spec import Kernel, Placement
from onnx2gpu.planner.storage import growing_layout


def place(kernel: Kernel) -> Placement:
    return place_result(kernel.result)


def place_result(node: Tensor) -> Placement:
    """Its cache is given the same layout."""
    assert isinstance(node, Append)
    return Placement(node.dtype, growing_layout(node.shape, node.axis, node.dtype))
