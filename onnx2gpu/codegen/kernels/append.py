"""Writes the new entries of a cache after its old ones."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import elementwise
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.caches import Append
from onnx2gpu.graph.movement import replaced
from onnx2gpu.planner.positions import LANE, position_of, sweep, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import lanes_for


def write(spec: KernelSpec) -> Iterator[Code]:
    source, node, storage = Source(spec.capabilities), spec.result, spec.storage
    assert isinstance(node, Append)
    cache, entries = node.inputs
    lanes = lanes_for(storage.dtype)
    lane = variable(LANE, lanes)
    flat = sweep("vector", entries.shape, range(node.rank), lane, lanes, lanes)
    position = position_of(flat)
    target = replaced(position, node.axis, position[node.axis] + cache.shape[node.axis])
    value = spec.evaluator().value(entries, position, flat.mask)
    function = Function(source, "compute", ["vector"], lane, lanes)
    function.stores(value, storage, storage.address(target), flat.mask)
    yield elementwise.render(source, flat.count)
