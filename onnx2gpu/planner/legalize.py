"""Gives a lookup a single index tensor, where the device cannot bind all that it has."""

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import Lookup, lookup, reshape, transpose
from onnx2gpu.graph.scattering import checked
from onnx2gpu.graph.tensor import Tensor, constant
from onnx2gpu_runtime.capabilities import Capabilities

_OTHER_BINDINGS = 3
"""The data, the result and the status."""


def legalize(node: Tensor, capabilities: Capabilities) -> Tensor:
    """A rule for `graph.rewrites.rewrite`."""
    indices = len(node.inputs) - 1
    if isinstance(node, Lookup) and indices + _OTHER_BINDINGS > capabilities.max_bindings:
        return _with_one_index(node)
    return node


def _with_one_index(node: Lookup) -> Tensor:
    x = node.inputs[0]
    followed = {axis: c for axis, c in enumerate(node.coordinates) if isinstance(c, int)}
    indexed = {axis: c for axis, c in enumerate(node.coordinates) if isinstance(c, Tensor)}
    offset = constant(0, INT32)
    for axis, index in indexed.items():
        offset = offset * x.shape[axis] + checked(index, x.shape[axis])
    rows = reshape(transpose(x, [*followed, *indexed]), [*(x.shape[a] for a in followed), -1])
    return lookup(rows, [*followed.values(), offset], node.shape)
