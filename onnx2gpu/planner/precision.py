"""Finds the tensors that need float32, whatever precision was asked for."""

from collections.abc import Sequence

from onnx2gpu.graph.dtypes import is_float, is_integer
from onnx2gpu.graph.tensor import Elementwise, Tensor
from onnx2gpu.planner.fusion.partition import INLINE


def exact_tensors(order: Sequence[Tensor]) -> set[Tensor]:
    """Floats that are rounded to integers further on, which half precision would shift."""
    found: set[Tensor] = set()
    for node in reversed(order):
        rounds = (
            isinstance(node, Elementwise) and node.function == "cast" and is_integer(node.dtype)
        )
        if (rounds or node in found) and isinstance(node, INLINE):
            found.update(x for x in node.inputs if is_float(x.dtype))
    return found
