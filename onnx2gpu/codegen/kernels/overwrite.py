"""A copy with some elements replaced: one dispatch copies, and one writes those."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import elementwise, scan
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.movement import Position, replaced
from onnx2gpu.graph.scattering import Overwritten
from onnx2gpu.graph.sizes import Variable
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.positions import Mask, position_of, sweep
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Value


def write(spec: KernelSpec) -> Iterator[Code]:
    x, _, updates = spec.result.inputs
    yield elementwise.fill(spec, x)
    source = Source(spec.capabilities)
    position = position_of(sweep("vector", updates.shape, range(x.rank), 0, 1, 1))
    _store(spec, Function(source, "compute", ["vector"], 0, 1), {}, position, ())
    yield elementwise.render(source, updates.size)


def write_totals(spec: KernelSpec) -> Iterator[Code]:
    """The updates follow from running totals, which the second dispatch computes."""

    def store(function: Function, totals: Value, position: Position, mask: Mask) -> None:
        _store(spec, function, {spec.anchors[0]: totals}, position, mask)

    yield elementwise.fill(spec, spec.result.inputs[0])
    yield scan.accumulate(spec, store)


def _store(
    spec: KernelSpec,
    function: Function,
    provided: dict[Tensor, Value],
    position: Position,
    mask: Mask,
) -> None:
    node, evaluator = spec.result, spec.evaluator(provided)
    assert isinstance(node, Overwritten)
    _, targets, updates = node.inputs
    index = evaluator.value(targets, position, mask)
    target = Variable("target", node.shape[node.axis], index).expr
    address = spec.storage.address(replaced(position, node.axis, target))
    value = evaluator.value(updates, position, mask)
    function.stores(value, spec.storage, address, (*mask, target))
