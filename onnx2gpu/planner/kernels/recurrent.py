"""Recurrent cells."""

from onnx2gpu.graph.dtypes import FLOAT16
from onnx2gpu.graph.recurrence import Recurrence
from onnx2gpu.graph.sizes import hint
from onnx2gpu.planner.costs.recurrent import Problem, candidates
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu_runtime.errors import UnsupportedError


def rank(spec: KernelSpec) -> Ranked:
    node = spec.result
    assert isinstance(node, Recurrence)
    weights = node.inputs[1]
    _, directions, batch, _, units = map(hint, node.shape)
    itemsize = (FLOAT16 if spec.in_half(weights.dtype) else node.dtype).itemsize
    problem = Problem(directions, batch, units, hint(weights.shape[1]), len(node.phases), itemsize)
    if not (options := candidates(problem, spec.options.target)):
        raise UnsupportedError(f"a hidden size of {units} exceeds this device's shared memory")
    return Ranked(problem, options)
