"""Ranks the tiles for a convolution with a halo by a model of the time that each takes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.costs.occupancy import SCHEDULERS, cheapest, joining, occupancy, overlapped
from onnx2gpu.planner.mma.halo import Halo, HaloTile
from onnx2gpu.planner.storage import VECTOR_BYTES
from onnx2gpu.targets import ConvolutionRates, Target
from onnx2gpu_runtime.plan import Array

_FRAGMENTS = (2, 2), (3, 2), (4, 2), (6, 2), (8, 2), (2, 4), (3, 4), (4, 4), (2, 1), (3, 1), (4, 1)
_SHAPES = _FRAGMENTS, (1, 2, 4, 6, 8), (1, 2, 4), (1, 2, 4)
_SOFTWARE_SHAPES = [(2, 1)], (2, 4), (1, 2), (1, 2)
_WARPS = range(2, 17)
_WIDTHS = 8, 16, 24, 32
_SPLITS = 1, 2, 4
_MOST_FETCHED_VECTORS, _MOST_FETCHED_WORDS = 12, 64
"""Of a step's pixels, for each thread."""
_MODEST_VECTORS = 10
"""Of shared memory for each thread's results."""


class Problem(NamedTuple):
    images: int
    height: int
    width: int
    """Both are of the result."""
    channels: int
    outputs: int
    kernel: tuple[int, int]
    reach: tuple[int, int]
    """As `HaloTile.reach`."""
    itemsize: int
    """Of what it reads."""
    words: int
    """That it loads for each vector, and holds until it stages that."""
    converts: bool
    """Whether it computes its input, and does not just copy halves."""
    can_split: bool
    engine: Halo


def tiles(problem: Problem, target: Target) -> Iterator[HaloTile]:
    engine, capabilities = problem.engine, target.capabilities
    limit = capabilities.shared_bytes // VECTOR_BYTES - 1  # one is for `split_k.glsl`
    phases, blocks = math.prod(problem.kernel) * engine.channels // engine.depth, _blocks(problem)
    shapes = itertools.product(*(_SOFTWARE_SHAPES if capabilities.software else _SHAPES))
    for (down, across), tall, wide, deep in shapes:
        threads, rows = tall * wide * deep * engine.warp, down * tall * engine.rows
        columns = across * wide * engine.columns
        if not (tall * wide * deep in _WARPS and threads <= capabilities.max_threads):
            continue
        if tall > target.multiprocessor.stacked_warps:
            continue
        if deep > blocks or (columns >= 2 * problem.outputs and wide > 1):
            continue
        ahead = min(_ahead(down, across * engine.limbs * engine.copies), phases)
        for width in _widths(problem, rows):
            sizes = engine, (down, across, phases), (tall, wide, deep)
            tile = HaloTile(
                *sizes, 0, 1, width=width, reach=problem.reach, ahead=ahead, prefetches=False
            )
            planes = engine.limbs * tile.halo_vectors
            fits = capabilities.software or tile.halo_vectors <= _MOST_FETCHED_VECTORS * threads
            room = min(max(2 * planes, _MODEST_VECTORS * threads), limit)
            least = math.ceil(tile.shared_vectors / room)
            passes = next((n for n in range(least, down) if down % n == 0), down)
            tile = replace(tile, buffers=min(limit // planes, 2), passes=passes)
            if fits and tile.buffers and tile.shared_vectors <= limit:
                yield tile
                if tile.halo_vectors * problem.words <= _MOST_FETCHED_WORDS * threads:
                    yield replace(tile, prefetches=True)


def _ahead(down: int, weights: int) -> int:
    """A warp with few pixels gets through a slice sooner, and has registers to spare."""
    return 3 if weights <= 2 and down <= 6 else 2 if weights <= 4 else 1


def _widths(problem: Problem, rows: int) -> list[int]:
    """Those that fill a tile, and those that divide a small image evenly."""
    if problem.height == 1:
        return [rows]
    even = {ceil_div(problem.width, parts) for parts in (1, 2, 3)}
    whole = {width for width in _WIDTHS if rows % width == 0}
    widths = [width for width in whole | even if width <= min(rows // 2, problem.width)]
    return sorted(widths) or [min(problem.width, rows)]


def _blocks(problem: Problem) -> int:
    return ceil_div(problem.channels, problem.engine.channels)


@lru_cache(1024)
def candidates(problem: Problem, target: Target) -> list[HaloTile]:
    """The best few, best first."""
    options = list(tiles(problem, target))
    splits = np.array(_SPLITS if problem.can_split else [1])[:, None]
    if not options:
        return []
    cost = cycles(problem, tabulate(options), splits, target, target.convolution)
    return cheapest(options, _SPLITS, cost)


def tabulate(options: list[HaloTile]) -> Array:
    def row(t: HaloTile) -> tuple[int, ...]:
        shape = t.height, t.width, t.rows, t.columns, t.threads, *t.fragments, t.warps[2]
        return *shape, t.halo_vectors, t.buffers, t.ahead, t.passes, t.shared_vectors, t.prefetches

    return np.array(list(map(row, options)), np.float64).T.copy()


def cycles(
    problem: Problem, table: Array, splits: Array, target: Target, rates: ConvolutionRates
) -> Array:
    """For each tile of a table. Infinite where there are too few channels for the splits."""
    height, width, rows, columns, threads, down, across, phases, k_warps = table[:9]
    halo_vectors, buffers, ahead, passes, shared, prefetches = table[9:]
    engine, warps = problem.engine, threads / problem.engine.warp
    all_steps = np.ceil(_blocks(problem) / k_warps)
    steps = np.ceil(all_steps / splits)
    rectangles = problem.images * np.ceil(problem.height / height) * np.ceil(problem.width / width)
    groups = rectangles * np.ceil(problem.outputs / columns) * splits

    slice_words = engine.rows * engine.depth * engine.limbs * engine.copies / 2 / engine.warp
    own_vectors = np.ceil(halo_vectors / threads)
    fetched = own_vectors * (prefetches * problem.words + rates.address_registers)
    held = rows * columns * k_warps / threads + (ahead * across + 2) * slice_words + fetched
    load, waves, spilling = occupancy(
        target, groups, threads, held + rates.registers, shared, rates.spill
    )

    # What a warp does in one step, and then a multiprocessor.
    own_slices = phases * engine.rows * engine.depth
    multiplying = (
        own_slices * down * across * engine.columns * (2 * engine.limbs - 1) * rates.product
    )
    reading = own_slices * engine.limbs * (down * rates.read + across * rates.weight)
    moving = halo_vectors * (rates.move + problem.converts * problem.words * rates.convert)
    weight_bytes = columns * phases * k_warps * engine.depth * 2 * engine.limbs
    filling = (halo_vectors * engine.lanes * problem.itemsize + weight_bytes) * rates.fill_byte
    busy_warps = np.ceil(load * warps / SCHEDULERS) * SCHEDULERS
    times = busy_warps * multiplying, load * (warps * reading + moving), load * filling
    results = rows * columns
    finish = load * results * (k_warps * 4 * rates.staged_byte + rates.stored)
    throughput = steps * overlapped(rates.overlap, *times) + finish

    own_work = (multiplying + moving / warps) * rates.serial
    own_step = (3 - buffers) * rates.step + np.hypot(own_work, phases / ahead * rates.wait)
    own_step = own_step + (1 - prefetches) * np.ceil(own_vectors * problem.words / 32) * rates.stall
    own_results = np.ceil(results / engine.lanes / threads)
    latency = steps * own_step + passes * rates.band + own_results * rates.result + rates.wave
    busy = overlapped(rates.overlap, throughput, waves * latency)
    code = phases * down * across * engine.limbs * rates.code
    total = rates.launch + code + busy * spilling + joining(splits, results, load, rates)
    return np.where(all_steps >= splits, total, np.inf)
