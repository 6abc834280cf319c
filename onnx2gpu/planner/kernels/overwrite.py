"""A copy with some elements replaced: one dispatch copies, and one writes those."""

from onnx2gpu.graph.cumulation import Cumulative
from onnx2gpu.graph.movement import Position, replaced
from onnx2gpu.graph.scattering import Overwritten
from onnx2gpu.graph.sizes import Variable
from onnx2gpu.graph.tensor import Elementwise, Tensor
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Context, Job
from onnx2gpu.planner.kernels import cumulate, elementwise
from onnx2gpu.planner.positions import Guard, position_of, sweep
from onnx2gpu.planner.values import Value


def may_take(context: Context, x: Tensor) -> bool:
    """Whether `x` is the running totals of a scatter's updates."""
    users = context.fusion.users
    match isinstance(x, Cumulative) and users[x]:
        case [Elementwise() as updates] if updates not in context.fusion.stored:
            return any(
                isinstance(y, Overwritten) and y.inputs[2] is updates for y in users[updates]
            )
    return False


def build(job: Job) -> None:
    node = job.result
    assert isinstance(node, Overwritten)
    x, targets, updates = node.inputs
    storage = elementwise.store(job, x)

    def store(function: Function, totals: Value | None, position: Position, guard: Guard) -> None:
        evaluator = job.evaluator(dict.fromkeys(job.postponed, totals) if totals else {})
        index = evaluator.value(targets, position, guard)
        target = Variable("target", node.shape[node.axis], index).expr
        address = storage.address(replaced(position, node.axis, target))
        value = evaluator.value(updates, position, guard)
        function.stores(value, storage, address, (*guard, target))

    match job.postponed:
        case [Cumulative() as totals]:
            cumulate.scan(job, totals, store)
        case _:
            position = position_of(sweep("vector", updates.shape, range(node.rank), 0, 1, 1))
            store(Function(job.source, "compute", ["vector"], 0, 1), None, position, ())
            elementwise.emit(job, updates.size)
