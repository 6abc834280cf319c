"""Depthwise convolution and pooling: a thread has a vector of channels of a block of pixels."""

import itertools
import math

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import unflatten_position
from onnx2gpu.graph.reduction import identity
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product
from onnx2gpu.planner.glsl import scalar_text
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.window_costs import (
    MAX_UNROLLED_LOADS,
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
    problem = _problem(window, job.stored_type(half).itemsize, plain_sides)
    blocking = job.choose(problem, candidates(problem, job.capabilities))
    lanes, rank = blocking.lanes, len(geometry.kernel)
    lane = variable(LANE, lanes)
    images, channels, *output = window.shape

    vectors = ceil_div(channels, lanes)
    channel = variable("vector", vectors) * lanes + lane
    in_channels = below(channel, channels)
    block = [*[1] * rank, blocking.height, blocking.width][-rank:]
    blocks = (images, *map(ceil_div, output, block))
    image, *corner = unflatten_position(variable("block", product(blocks)), blocks)
    corner = [c * pixels for c, pixels in zip(corner, block, strict=True)]
    plane = unflatten_position(variable("plane", problem.taps[2]), geometry.kernel[:-2])

    def last(line: Size, column: Size) -> tuple[Size, ...]:
        return (*plane, line, column)[-rank:]

    by_pixel = problem.columns(blocking.width)
    columns = sorted(set(itertools.chain(*by_pixel)))
    line = variable("line", problem.lines(blocking.height))
    *source, start = geometry.source(tuple(corner), last(line, 0))
    source.append(start + variable("column", columns[-1] + 1))
    guard = in_channels
    for c, pixels, length in zip(source, block, x.shape[2:], strict=True):
        guard += below(c, length) if pixels > 1 else ()
    value = job.evaluator().value(x, (image, channel, *source), guard)
    parameters = ["block", "vector", "plane", "line", "column"]
    Function(job.source, "load_input", parameters, lane, lanes).returns(value)

    for weight in weights:
        tap = last(variable("line", problem.taps[1]), variable("tap", problem.taps[0]))
        value = job.evaluator().value(weight, (*tap, channel), in_channels)
        parameters = ["vector", "plane", "line", "tap"]
        Function(job.source, "load_weight", parameters, lane, lanes).returns(value)

    type_name = job.source.type(window.dtype)
    offsets = [*[0] * rank, variable("y", blocking.height), variable("x", blocking.width)][-rank:]
    pixel = [c + offset for c, offset in zip(corner, offsets, strict=True)]
    parameters = ["block", "vector", "y", "x", f"{type_name} totals[{lanes}]"]
    job.write_epilogue(
        Function(job.source, "store", parameters, lane, lanes, prefetches=True),
        {window: Provided(window.dtype, "totals")},
        (image, channel, *pixel),
        half,
        guard=tuple(itertools.chain(*map(below, pixel, output))),
        overhang=in_channels,
    )

    count, items = product(blocks) * vectors, group_items(blocking)
    is_short = len(columns) * problem.lines(blocking.height) <= MAX_UNROLLED_LOADS
    job.emit(
        "window",
        ceil_div(count, items),
        items * blocking.workers,
        operations=window.size * 2 * math.prod(geometry.kernel),
        count=count,
        blocks=product(blocks),
        run=_run(vectors, plain_sides),
        type=type_name,
        blocking=blocking,
        taps=problem.taps,
        line_stride=problem.strides[0],
        columns=columns,
        column_of=[list(map(columns.index, taps)) for taps in by_pixel],
        unroll=is_short and not job.capabilities.software,
        weighted=problem.weighted,
        identity=scalar_text.literal(identity(window.combiner, window.dtype), window.dtype),
        combine=scalar_text.call(window.combiner, window.dtype, window.dtype, ["a", "b"]),
    )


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


def _problem(window: Window, itemsize: int, plain_sides: int) -> Problem:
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
        plain_sides > 0,
    )
