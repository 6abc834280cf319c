"""The ways for a workgroup to have all channels of its pixels, ranked by a model of their time."""

import math
from functools import lru_cache
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.costs import window as window_costs
from onnx2gpu.planner.costs.window import Blocking
from onnx2gpu.targets import Target

QUAD = 4
BLOCKS = 1, 2, 3, 4, 6, 8, 16, 32
MAX_OWN_QUADS, MAX_PREFETCHED_QUADS = 8, 3
_OTHER_REGISTERS, _QUAD_OPERATIONS = 40, 64


class PixelTile(NamedTuple):
    blocking: Blocking
    blocks: int
    """In a workgroup."""


class Problem(NamedTuple):
    window: window_costs.Problem
    stages: int
    subgroup: int


class Shares(NamedTuple):
    """What the threads of a workgroup have, as `normalized_window.comp` names it."""

    vectors: int
    quads: int
    pixels: int
    threads: int
    team: int

    @property
    def own_quads(self) -> int:
        return ceil_div(self.quads, self.team)

    @property
    def rounds(self) -> int:
        return ceil_div(self.pixels * self.team, self.threads)

    @property
    def prefetches(self) -> bool:
        return self.rounds == 1 and self.own_quads <= MAX_PREFETCHED_QUADS


def shares(problem: Problem, tile: PixelTile) -> Shares:
    (height, width, lanes, workers), subgroup = tile.blocking, problem.subgroup
    vectors, quads = (ceil_div(problem.window.channels, n) for n in (lanes, QUAD))
    threads = ceil_div(tile.blocks * vectors * workers, subgroup) * subgroup
    team = min(1 << (quads - 1).bit_length(), subgroup)
    return Shares(vectors, quads, tile.blocks * height * width, threads, team)


@lru_cache(4096)
def candidates(problem: Problem, target: Target) -> list[PixelTile]:
    capabilities, window = target.capabilities, problem.window

    def fits(tile: PixelTile) -> bool:
        own, (height, width, lanes, workers) = shares(problem, tile), tile.blocking
        line = len(window.offsets(width)) * lanes * window.itemsize // 4
        registers = _OTHER_REGISTERS + height * width * lanes + line
        return (
            own.threads <= capabilities.max_threads
            and own.threads * registers <= target.multiprocessor.registers
            and workers * own.pixels * own.vectors * lanes * 4 <= capabilities.shared_bytes
            and own.own_quads <= MAX_OWN_QUADS
        )

    options = (PixelTile(x, n) for x in window_costs.candidates(window, target) for n in BLOCKS)
    return sorted(filter(fits, options), key=lambda tile: cycles(problem, tile, target))


def cycles(problem: Problem, tile: PixelTile, target: Target) -> float:
    own, rates = shares(problem, tile), target.window
    items = tile.blocks * own.vectors
    sliding = window_costs.cycles(problem.window, tile.blocking, target, rates, items)
    shuffles = problem.stages * math.log2(own.team)
    work = own.own_quads * _QUAD_OPERATIONS
    waiting = shuffles * target.reduce.shuffle + (not own.prefetches) * target.reduce.wait
    load = window_costs.load(problem.window, tile.blocking, target, items)
    busy = load * own.pixels * own.team * (work + 4 * shuffles) * rates.operation
    window, (height, width, _, workers) = problem.window, tile.blocking
    # With all channels, a workgroup reads more than the first wait for memory brings.
    nbytes = tile.blocks * window.inputs(height, width) * window.channels * window.itemsize
    sliding += nbytes * target.convolution.fill_byte
    sliding += (window.lines(height) // workers - 1) * target.reduce.wait
    return sliding + rates.barrier + own.rounds * (work * rates.code + waiting) + busy
