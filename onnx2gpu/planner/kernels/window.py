"""Depthwise convolution and pooling."""

import math

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.sizes import Shape, ceil_div, hint, product
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.window import Blocking, Problem, candidates, group_items
from onnx2gpu.planner.kernels.family import Ranked, epilogue_placement
from onnx2gpu.planner.kernels.small_sums import Regions
from onnx2gpu.planner.positions import follow, probe, vector_axis
from onnx2gpu.planner.spec import Kernel, KernelSpec, Placement
from onnx2gpu_runtime.plan import Role

_CHANNELS, _LEAST_LANES = 1, 4
_RUNS = 32, 16, 8
"""Of channels, for a workgroup that sums its results. A whole block fills cache lines best."""


def place(kernel: Kernel) -> Placement:
    (window,) = kernel.anchors
    is_weighted = len(window.inputs) > 1
    position, lane = probe(window.shape, _CHANNELS, _LEAST_LANES)
    half = is_weighted or kernel.reads_half
    return epilogue_placement(kernel, position, lane, _LEAST_LANES, half)


def rank(spec: KernelSpec) -> Ranked:
    problem = problem_of(spec, by_pixels=plain_sides(spec) > 0)
    return Ranked(problem, candidates(problem, spec.options.target))


def blocks_of(window: Tensor, blocking: Blocking) -> Shape:
    """How many there are along each axis of an image."""
    output = window.shape[2:]
    return tuple(map(ceil_div, output, blocking.sides(len(output))))


def regions(spec: KernelSpec, blocking: Blocking) -> Regions:
    window, items, (_, width, lanes, workers) = spec.anchors[0], group_items(blocking), blocking
    images, channels, *_ = window.shape
    # Little of the last run may be idle.
    run = next((n for n in _RUNS if -hint(channels) % n <= hint(channels) // 8), _RUNS[-1])
    blocks = items * lanes // run
    grid = images, ceil_div(product(blocks_of(window, blocking)), blocks), ceil_div(channels, run)
    if workers == 1:
        return Regions(grid, run, lanes, blocks, items, shared_bytes=0)
    exchanged = items * workers * width * lanes * FLOAT32.itemsize
    return Regions(grid, run, lanes, blocks * width, items * workers, exchanged)


def plain_sides(kernel: Kernel) -> int:
    """Of the input and the result, how many have pixels and not channels side by side."""
    (window,) = kernel.anchors
    position, lane = probe(window.shape, _CHANNELS, _LEAST_LANES)
    stored = follow(kernel.chain, position)[0][-1]
    writes_plain = kernel.role is not Role.SCRATCH and vector_axis(stored, lane) != len(stored) - 1
    return (kernel.contiguous_axis(window.inputs[0]) != _CHANNELS) + writes_plain


def problem_of(spec: KernelSpec, by_pixels: bool) -> Problem:
    window = spec.anchors[-1]
    assert isinstance(window, Window)
    geometry = window.geometry
    images, channels, *output = map(hint, window.shape)
    *planes, lines, width = (1, *output)
    *far_taps, tap_lines, taps = (1, *geometry.kernel)
    shares_lines = len(output) > 1 and geometry.dilations[-2] == 1
    return Problem(
        images * math.prod(planes),
        channels,
        (lines, width),
        (taps, tap_lines, math.prod(far_taps)),
        (geometry.strides[-2] if shares_lines else 0, geometry.strides[-1]),
        geometry.dilations[-1],
        spec.storage.dtype.itemsize,
        len(window.inputs) > 1,
        by_pixels,
        spec.options.target.multiprocessor.hoists_loads,
    )
