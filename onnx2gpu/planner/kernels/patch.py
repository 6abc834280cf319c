"""A convolution and the window after it, on overlapping patches."""

import math

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.sizes import ceil_div, product
from onnx2gpu.planner.costs.patch import QUAD, PatchTile, Problem, candidates
from onnx2gpu.planner.kernels import matmul, window
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.kernels.small_sums import Regions
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import VECTOR_BYTES


def problem_of(spec: KernelSpec) -> Problem:
    (convolution,), node = spec.producers, spec.anchors[-1]
    assert isinstance(node, Window)
    return Problem(
        matmul.problem_of(convolution),
        window.problem_of(spec, by_pixels=False),
        (node.geometry.strides[0], node.geometry.spans[0]),
    )


def rank(spec: KernelSpec) -> Ranked:
    """There are no candidates if two kernels would be quicker."""
    problem = problem_of(spec)
    return Ranked(problem, candidates(problem, spec.options.target))


def regions(spec: KernelSpec, patching: PatchTile) -> Regions:
    node, tile = spec.anchors[-1], patching.tile
    assert isinstance(node, Window)
    (images, channels, *output), quads = node.shape, tile.columns // QUAD
    count = product(map(ceil_div, output, patching.pixels))
    weights = (len(node.inputs) - 1) * math.prod(node.geometry.kernel) * quads
    return Regions(
        (images, count, ceil_div(channels, tile.columns)),
        tile.columns,
        QUAD,
        min(math.prod(patching.blocks), tile.threads // quads),
        tile.threads,
        (tile.shared_vectors + weights) * VECTOR_BYTES,
    )
