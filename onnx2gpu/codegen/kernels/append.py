"""Writes the new entries of a cache: after its old ones, or over some of them."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import elementwise
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.caches import Append, Update
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.sizes import Variable
from onnx2gpu.planner.positions import LANE, broadcast_source, position_of, sweep, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import lanes_for


def write(spec: KernelSpec) -> Iterator[Code]:
    source, node, storage = Source(spec.capabilities), spec.result, spec.storage
    assert isinstance(node, Append | Update)
    cache, entries, *_ = node.inputs
    lanes, length, evaluator = lanes_for(storage.dtype), cache.shape[node.axis], spec.evaluator()
    lane = variable(LANE, lanes)
    flat = sweep("vector", entries.shape, range(node.rank), lane, lanes, lanes)
    position, mask = position_of(flat), flat.mask
    value = evaluator.value(entries, position, mask)
    if isinstance(node, Append):
        entry = length + position[node.axis]
    else:
        starts = node.inputs[2]
        sequence = broadcast_source(position, entries.shape, starts.shape)
        start = Variable("start", length, evaluator.value(starts, sequence, mask)).expr
        entry, mask = (start + position[node.axis]) % length, (*mask, start)
    function = Function(source, "compute", ["vector"], lane, lanes)
    function.stores(value, storage, storage.address(replaced(position, node.axis, entry)), mask)
    yield elementwise.render(source, flat.count)
