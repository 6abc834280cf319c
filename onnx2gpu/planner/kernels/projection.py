"""A patch, and the product that mixes its channels."""

from onnx2gpu.graph.sizes import hint
from onnx2gpu.planner.costs.projection import Problem, ranked
from onnx2gpu.planner.kernels import patch
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.spec import KernelSpec


def problem_of(spec: KernelSpec) -> Problem:
    return Problem(patch.problem_of(spec.producers[0]), hint(spec.anchors[-1].shape[-1]))


def rank(spec: KernelSpec) -> Ranked:
    problem = problem_of(spec)
    return Ranked(problem, ranked(problem, spec.options.target)[0])
