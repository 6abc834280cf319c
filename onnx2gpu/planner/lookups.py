"""Gives a lookup a single index tensor, where the device cannot bind all that it has."""

from collections.abc import Mapping
from typing import TypeVar

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import Lookup, lookup, reshape, transpose
from onnx2gpu.graph.scattering import checked
from onnx2gpu.graph.tensor import Tensor, ancestry, constant, origin

Label = TypeVar("Label")

_OTHER_BINDINGS = 3
"""The data, the result and the status."""


def within_bindings(outputs: Mapping[Tensor, Label], bindings: int) -> dict[Tensor, Label]:
    """The same outputs, of a graph in which only what must change is new."""
    new: dict[Tensor, Tensor] = {}
    for node in ancestry(outputs):
        inputs = [new[x] for x in node.inputs]
        new[node] = node if tuple(inputs) == node.inputs else node.with_inputs(inputs)
        if isinstance(same := new[node], Lookup) and len(inputs) - 1 + _OTHER_BINDINGS > bindings:
            token = origin.set(node.origin)
            new[node] = _with_one_index(same)
            origin.reset(token)
    return {new[x]: label for x, label in outputs.items()}


def _with_one_index(node: Lookup) -> Tensor:
    x = node.inputs[0]
    followed = {axis: c for axis, c in enumerate(node.coordinates) if isinstance(c, int)}
    indexed = {axis: c for axis, c in enumerate(node.coordinates) if isinstance(c, Tensor)}
    offset = constant(0, INT32)
    for axis, index in indexed.items():
        offset = offset * x.shape[axis] + checked(index, x.shape[axis])
    rows = reshape(transpose(x, [*followed, *indexed]), [*(x.shape[a] for a in followed), -1])
    return lookup(rows, [*followed.values(), offset], node.shape)
