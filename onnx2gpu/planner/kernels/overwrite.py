"""A copy with some elements replaced: one dispatch copies, and one writes those."""

from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.scattering import Overwritten
from onnx2gpu.graph.sizes import Variable
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels import elementwise
from onnx2gpu.planner.positions import position_of, sweep


def build(job: Job) -> None:
    node = job.result
    assert isinstance(node, Overwritten)
    x, targets, updates = node.inputs
    storage = elementwise.store(job, x)

    position = position_of(sweep("vector", updates.shape, range(node.rank), 0, 1, 1))
    evaluator = job.evaluator()
    target = Variable("target", node.shape[node.axis], evaluator.value(targets, position)).expr
    address = storage.address(replaced(position, node.axis, target))
    function = Function(job.source, "compute", ["vector"], 0, 1)
    function.stores(evaluator.value(updates, position), storage, address, guard=(target,))
    elementwise.emit(job, updates.size)
