"""The blocks that a window can use, ranked by a model of the time that each takes."""

import itertools
import math
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.targets import Target, WindowRates

THREADS = 128
ITEMS_WHEN_SHARED = 32
MAX_UNROLLED_LOADS, MAX_HOISTED_LOADS = 64, 16
MAX_SIDE = 8
MAX_TOTALS = 64
"""That a thread keeps in registers."""


class Blocking(NamedTuple):
    height: int
    width: int
    lanes: int
    workers: int
    """Threads that share a block: one, or one for each line of the window."""

    def sides(self, rank: int) -> list[int]:
        """Along each of so many axes."""
        return [*[1] * rank, self.height, self.width][-rank:]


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
    by_pixels: bool
    """Whether neighbouring threads have neighbouring pixels, to suit a plain layout."""
    hoists_loads: bool
    """As `Multiprocessor.hoists_loads`."""

    @property
    def unrolled_loads(self) -> int:
        return MAX_HOISTED_LOADS if self.hoists_loads else MAX_UNROLLED_LOADS

    def columns(self, width: int) -> list[list[int]]:
        """For each pixel of a block's line, the input columns of its taps."""
        taps = range(self.taps[0])
        return [[x * self.strides[1] + tap * self.dilation for tap in taps] for x in range(width)]

    def offsets(self, width: int) -> list[int]:
        """The input columns that a block reads."""
        return sorted(set(itertools.chain(*self.columns(width))))

    def lines(self, height: int) -> int:
        return (height - 1) * self.strides[0] + self.taps[1]

    def inputs(self, height: int, width: int) -> int:
        """How many vectors a block reads of each plane."""
        return self.lines(height) * len(self.offsets(width))

    def can_unroll(self, height: int, width: int) -> bool:
        """A block of several lines needs that."""
        return self.strides[0] > 0 and self.inputs(height, width) <= self.unrolled_loads


def group_items(blocking: Blocking) -> int:
    return THREADS if blocking.workers == 1 else ITEMS_WHEN_SHARED


def candidates(problem: Problem, target: Target) -> list[Blocking]:
    capabilities = target.capabilities

    def fits(blocking: Blocking) -> bool:
        height, width, lanes, workers = blocking
        if problem.by_pixels and (width > 1 or lanes > 4):
            return False
        if height > problem.output[0] or width > problem.output[1]:
            return height == width == workers == 1
        if workers > 1:
            threads = workers * ITEMS_WHEN_SHARED
            exchanged = threads * width * lanes * max(problem.itemsize, 4)
            has_room = (
                threads <= capabilities.max_threads and exchanged <= capabilities.shared_bytes
            )
            return has_room and height == 1 and width <= workers
        unrolls = problem.can_unroll(height, width)
        return height * width * lanes <= MAX_TOTALS and (height == 1 or unrolls)

    longest = 2 if capabilities.software else MAX_SIDE
    heights, widths = (_sides(length, longest) for length in problem.output)
    lanes = sorted({4, 8 if problem.itemsize < 4 else 4})
    options = itertools.product(heights, widths, lanes, sorted({1, problem.taps[1]}))
    return sorted(
        filter(fits, itertools.starmap(Blocking, options)),
        key=lambda blocking: cycles(problem, blocking, target, target.window),
    )


def least_cycles(problem: Problem, target: Target) -> float:
    return cycles(problem, candidates(problem, target)[0], target, target.window)


def _sides(length: int, longest: int) -> list[int]:
    """Powers of two, and the shortest side that needs no more blocks than the longest does."""
    powers = (1 << exponent for exponent in range(longest.bit_length()))
    return sorted({*powers, ceil_div(length, ceil_div(length, longest))})


def load(problem: Problem, blocking: Blocking, target: Target, group: int) -> int:
    """The workgroups of the busiest multiprocessor, if each has so many items."""
    blocks = math.prod(map(ceil_div, problem.output, blocking.sides(2)))
    items = problem.planes * blocks * ceil_div(problem.channels, blocking.lanes)
    return ceil_div(ceil_div(items, group), target.cores)


def cycles(
    problem: Problem, blocking: Blocking, target: Target, rates: WindowRates, group: int = 0
) -> float:
    """`group` is the items of a workgroup, if they are not the usual."""
    (height, width, lanes, workers), (taps, tap_lines, planes) = blocking, problem.taps
    group = group or group_items(blocking)
    busiest = load(problem, blocking, target, group) * group

    loads = planes * (problem.inputs(height, width) + problem.weighted * taps * tap_lines)
    totals = height * width * lanes
    operations = totals * (taps * tap_lines * planes + 8) + loads * lanes
    moving = (loads + height * width) * (rates.load + lanes * problem.itemsize * rates.load_byte)
    work = math.hypot(moving, operations * rates.operation) * (1 + totals * rates.crowding)
    exchanging = rates.barrier + busiest * totals * workers * rates.exchange if workers > 1 else 0
    return (
        rates.launch + (operations + 8 * loads) / workers * rates.code + busiest * work + exchanging
    )
