"""A window, and the reductions over its channels."""

from onnx2gpu.planner.costs.normalized_window import Problem, candidates
from onnx2gpu.planner.kernels import window
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.spec import KernelSpec


def problem_of(spec: KernelSpec) -> Problem:
    (sliding,), subgroup = spec.producers, spec.capabilities.subgroup_size
    assert subgroup
    return Problem(window.problem_of(sliding, by_pixels=False), len(spec.anchors) - 1, subgroup)


def rank(spec: KernelSpec) -> Ranked:
    problem = problem_of(spec)
    return Ranked(problem, candidates(problem, spec.options.target))
