"""Depthwise convolution and pooling: a thread has a vector of channels of a block of pixels."""

import itertools
import math
from typing import NamedTuple

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import unflatten_position
from onnx2gpu.graph.reduction import identity
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product
from onnx2gpu.planner import scalar_text
from onnx2gpu.planner.functions import Function
from onnx2gpu.planner.kernel import Job
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.values import Provided
from onnx2gpu_runtime.capabilities import Capabilities

THREADS = 128
ITEMS_WHEN_SHARED = 32
MAX_UNROLLED_LOADS = 64
MAX_TOTALS = 64
"""That a thread keeps in registers."""


class Blocking(NamedTuple):
    height: int
    width: int
    lanes: int
    workers: int
    """Threads that share a block: one, or one for each line of the window."""


class Problem(NamedTuple):
    """In one dimension, there is a single line."""

    planes: int
    channels: int
    output: tuple[int, int]
    taps: tuple[int, int, int]
    """Along a line, across lines, and over all further axes."""
    strides: tuple[int, int]
    """Across lines, 0 if dilation keeps them from being shared; and along a line."""
    dilation: int
    itemsize: int
    weighted: bool

    def columns(self, width: int) -> list[list[int]]:
        """For each pixel of a block's line, the input columns of its taps."""
        taps = range(self.taps[0])
        return [[x * self.strides[1] + tap * self.dilation for tap in taps] for x in range(width)]

    def lines(self, height: int) -> int:
        return (height - 1) * self.strides[0] + self.taps[1]


class Rates(NamedTuple):
    """In cycles."""

    launch: float = 7500
    code: float = 3
    load: float = 0.1
    load_byte: float = 1 / 64
    operation: float = 1 / 100
    exchange: float = 0.05
    barrier: float = 200
    crowding: float = 0.005


RATES = Rates()


def build(job: Job) -> None:
    (window,) = job.anchors
    assert isinstance(window, Window)
    geometry, (x, *weights) = window.geometry, window.inputs
    half = bool(weights) or job.reads_half
    problem = _problem(window, job.stored_type(half).itemsize)
    blocking = job.choose(problem, _candidates(problem, job.capabilities))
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

    count, items = product(blocks) * vectors, _items(blocking)
    is_short = len(columns) * problem.lines(blocking.height) <= MAX_UNROLLED_LOADS
    job.emit(
        "window",
        ceil_div(count, items),
        items * blocking.workers,
        operations=window.size * 2 * math.prod(geometry.kernel),
        count=count,
        vectors=vectors,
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


def _problem(window: Window, itemsize: int) -> Problem:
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
    )


def _items(blocking: Blocking) -> int:
    return THREADS if blocking.workers == 1 else ITEMS_WHEN_SHARED


def _candidates(problem: Problem, capabilities: Capabilities) -> list[Blocking]:
    def fits(blocking: Blocking) -> bool:
        height, width, lanes, workers = blocking
        if height > problem.output[0] or width > problem.output[1]:
            return height == width == workers == 1
        if workers > 1:
            threads = workers * ITEMS_WHEN_SHARED
            exchanged = threads * width * lanes * max(problem.itemsize, 4)
            has_room = (
                threads <= capabilities.max_threads and exchanged <= capabilities.shared_bytes
            )
            return has_room and height == 1 and width <= workers
        loads = problem.lines(height) * len(set(itertools.chain(*problem.columns(width))))
        unrolls = problem.strides[0] > 0 and loads <= MAX_UNROLLED_LOADS
        return height * width * lanes <= MAX_TOTALS and (height == 1 or unrolls)

    sides = (1, 2) if capabilities.software else (1, 2, 4, 7, 8)
    lanes = sorted({4, 8 if problem.itemsize < 4 else 4})
    options = itertools.product(sides[:3], sides, lanes, sorted({1, problem.taps[1]}))
    return sorted(
        filter(fits, itertools.starmap(Blocking, options)),
        key=lambda blocking: cycles(problem, blocking, capabilities.multiprocessors, RATES),
    )


def cycles(problem: Problem, blocking: Blocking, cores: int, rates: Rates) -> float:
    """A model of the time taken. Its rates are fitted by `benchmarks/fit_tiles.py`."""
    height, width, lanes, workers = blocking
    taps, tap_lines, planes = problem.taps
    blocks = ceil_div(problem.output[0], height) * ceil_div(problem.output[1], width)
    items = problem.planes * blocks * ceil_div(problem.channels, lanes)
    busiest = ceil_div(ceil_div(items, _items(blocking)), cores) * _items(blocking)

    inputs = problem.lines(height) * len(set(itertools.chain(*problem.columns(width))))
    loads = planes * (inputs + problem.weighted * taps * tap_lines)
    totals = height * width * lanes
    operations = totals * (taps * tap_lines * planes + 8) + loads * lanes
    moving = (loads + height * width) * (rates.load + lanes * problem.itemsize * rates.load_byte)
    work = math.hypot(moving, operations * rates.operation) * (1 + totals * rates.crowding)
    exchanging = rates.barrier + busiest * totals * workers * rates.exchange if workers > 1 else 0
    return (
        rates.launch + (operations + 8 * loads) / workers * rates.code + busiest * work + exchanging
    )
