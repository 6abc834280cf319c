"""A convolution and the window after it, on overlapping patches."""

from onnx2gpu.graph.convolution import Window
from onnx2gpu.planner.costs.patch import Problem, candidates
from onnx2gpu.planner.kernels import matmul, window
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.spec import KernelSpec


def rank(spec: KernelSpec) -> Ranked:
    """There are no candidates if two kernels would be quicker."""
    (convolution,), node = spec.producers, spec.anchors[-1]
    assert isinstance(node, Window)
    problem = Problem(
        matmul.problem_of(convolution),
        window.problem_of(spec, by_pixels=False),
        (node.geometry.strides[0], node.geometry.spans[0]),
    )
    return Ranked(problem, candidates(problem, spec.options.target))
