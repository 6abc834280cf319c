"""Elementwise kernels store along the axis that a product will read, or else that they read."""

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.spec import Kernel, Placement
from onnx2gpu.planner.storage import lanes_for


def place(kernel: Kernel) -> Placement:
    return _placement(kernel, kernel.result)


def place_copy(kernel: Kernel) -> Placement:
    """For a result that starts as a copy of its first input."""
    return _placement(kernel, kernel.result.inputs[0])


def _placement(kernel: Kernel, x: Tensor) -> Placement:
    half = kernel.reads_half or isinstance(kernel.result, Packed)
    axis = kernel.contiguous_axis(x) if kernel.wanted_axis is None else kernel.wanted_axis
    return kernel.placement(half, axis, lanes_for(kernel.stored_type(half)))
