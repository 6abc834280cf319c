"""Depthwise convolution and pooling: a thread has a vector of channels of a block of pixels."""

import itertools
import math
from typing import Any

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.reduction import identity
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product
from onnx2gpu.planner.glsl import scalar_text
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.window_costs import (
    MAX_UNROLLED_LOADS,
    Blocking,
    Problem,
    candidates,
    group_items,
)
from onnx2gpu.planner.positions import LANE, below, follow, probe, variable, vector_axis
from onnx2gpu.planner.values import Provided


def build(job: Job) -> None:
    (window,) = job.anchors
    assert isinstance(window, Window)
    geometry, (x, *weights) = window.geometry, window.inputs
    half = bool(weights) or job.reads_half
    plain_sides = _plain_sides(job, window)
    problem = problem_of(window, job.stored_type(half).itemsize, plain_sides > 0)
    blocking = job.choose(problem, candidates(problem, job.capabilities))
    lanes, rank = blocking.lanes, len(geometry.kernel)
    lane = variable(LANE, lanes)
    images, channels, *output = window.shape

    vectors = ceil_div(channels, lanes)
    channel = variable("vector", vectors) * lanes + lane
    block = [*[1] * rank, blocking.height, blocking.width][-rank:]
    blocks = (images, *map(ceil_div, output, block))
    image, *corner = unflatten_position(variable("block", product(blocks)), blocks)
    corner = [c * pixels for c, pixels in zip(corner, block, strict=True)]
    plane = unflatten_position(variable("plane", problem.taps[2]), geometry.kernel[:-2])

    def last(line: Size, column: Size) -> tuple[Size, ...]:
        return (*plane, line, column)[-rank:]

    line = variable("line", problem.lines(blocking.height))
    *source, start = geometry.source(tuple(corner), last(line, 0))
    source.append(start + variable("column", problem.offsets(blocking.width)[-1] + 1))
    guard = below(channel, channels)
    for c, pixels, length in zip(source, block, x.shape[2:], strict=True):
        guard += below(c, length) if pixels > 1 else ()
    value = job.evaluator().value(x, (image, channel, *source), guard)
    parameters = ["block", "vector", "plane", "line", "column"]
    Function(job.source, "load_input", parameters, lane, lanes).returns(value)

    for weight in weights:
        tap = last(variable("line", problem.taps[1]), variable("tap", problem.taps[0]))
        value = job.evaluator().value(weight, (*tap, channel), below(channel, channels))
        parameters = ["vector", "plane", "line", "tap"]
        Function(job.source, "load_weight", parameters, lane, lanes).returns(value)
    write_store(job, window, blocking, ["block"], (image, channel, *corner), half)

    count, items = product(blocks) * vectors, group_items(blocking)
    job.emit(
        "window",
        ceil_div(count, items),
        items * blocking.workers,
        operations=operations(window),
        count=count,
        blocks=product(blocks),
        run=_run(vectors, plain_sides),
        type=job.source.type(window.dtype),
        **sliding(job, window, problem, blocking),
    )


def write_store(
    job: Job, window: Window, blocking: Blocking, names: list[str], first: Position, half: bool
) -> None:
    """Write `store` for pixel (y, x) of the block whose `first` position has these variables."""
    (image, channel, *corner), (_, channels, *output) = first, window.shape
    offsets = [*[0] * len(corner), variable("y", blocking.height), variable("x", blocking.width)]
    pixel = [c + offset for c, offset in zip(corner, offsets[-len(corner) :], strict=True)]
    lanes = blocking.lanes
    parameters = [*names, "vector", "y", "x", f"{job.source.type(window.dtype)} totals[{lanes}]"]
    inside = map(below, (*pixel, channel // lanes), (*output, ceil_div(channels, lanes)))
    job.write_epilogue(
        Function(job.source, "store", parameters, variable(LANE, lanes), lanes, prefetches=True),
        {window: Provided(window.dtype, "totals")},
        (image, channel, *pixel),
        half,
        guard=tuple(itertools.chain(*inside)),
        overhang=below(channel, channels),
    )


def sliding(job: Job, window: Window, problem: Problem, blocking: Blocking) -> dict[str, Any]:
    """The parameters of `sliding.glsl`."""
    offsets = problem.offsets(blocking.width)
    is_short = problem.inputs(blocking.height, blocking.width) <= MAX_UNROLLED_LOADS
    return {
        "blocking": blocking,
        "taps": problem.taps,
        "line_stride": problem.strides[0],
        "offsets": offsets,
        "offset_of": [list(map(offsets.index, taps)) for taps in problem.columns(blocking.width)],
        "unroll_lines": is_short and not job.capabilities.software,
        "weighted": problem.weighted,
        "identity": scalar_text.literal(identity(window.combiner, window.dtype), window.dtype),
        "combine": scalar_text.call(window.combiner, window.dtype, window.dtype, ["a", "b"]),
    }


def operations(window: Window) -> Size:
    return window.size * 2 * math.prod(window.geometry.kernel)


def _plain_sides(job: Job, window: Window) -> int:
    """Of the input and the result, how many have pixels and not channels side by side."""
    context = job.context
    position, lane = probe(window.shape, 1, 4)
    stored = follow(context.fusion.chains.get(job.result, ()), position)[0][-1]
    writes_plain = job.result in context.roles and vector_axis(stored, lane) != len(stored) - 1
    return (context.contiguous_axis(window.inputs[0]) != 1) + writes_plain


def _run(vectors: Size, plain_sides: int) -> Size:
    """How many neighbouring threads go along the channels, before they go along the pixels."""
    if plain_sides == 0:
        return vectors
    return 2 if plain_sides == 1 and isinstance(vectors, int) and vectors % 2 == 0 else 1


def problem_of(window: Window, itemsize: int, by_pixels: bool) -> Problem:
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
        itemsize,
        len(window.inputs) > 1,
        by_pixels,
    )
