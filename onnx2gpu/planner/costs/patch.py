"""The patches that a product and a window can share, ranked by a model of their time."""

import itertools
import math
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.costs import matmul as matmul_costs
from onnx2gpu.planner.costs import occupancy
from onnx2gpu.planner.costs import window as window_costs
from onnx2gpu.planner.costs.window import Blocking
from onnx2gpu.planner.mma.engine import Engine, Tile
from onnx2gpu.planner.storage import VECTOR_BYTES
from onnx2gpu.targets import PatchRates, Target
from onnx2gpu_runtime.plan import Array

QUAD = 4
"""The channels that a thread slides over."""
MAX_COLUMNS = 64
MAX_OWN_PIXELS = 16
"""Each thread's, all of which are unrolled."""
MAX_WIDTH, HEIGHTS = 32, (1, 2, 4)
"""Of a region, and of a block."""
WORTHWHILE = 1.0
"""The most time that one kernel may take, as a multiple of that of the two."""


class PatchTile(NamedTuple):
    tile: Tile
    blocks: tuple[int, int]
    """Down and across a workgroup's region of the result."""
    height: int
    """Of a block, which is one pixel wide."""

    @property
    def pixels(self) -> tuple[int, int]:
        return self.blocks[0] * self.height, self.blocks[1]

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.height, 1, QUAD, 1)


class Problem(NamedTuple):
    product: matmul_costs.Problem
    window: window_costs.Problem
    vertical: tuple[int, int]
    """The window's stride and span across lines."""

    def patch(self, pixels: tuple[int, int]) -> tuple[int, int]:
        """The height and width of what a region depends on."""
        (stride, span), window = self.vertical, self.window
        width = (pixels[1] - 1) * window.strides[1] + window.offsets(1)[-1] + 1
        return (pixels[0] - 1) * stride + span, width


def candidates(problem: Problem, target: Target) -> list[PatchTile]:
    """Best first, and none if two kernels would be quicker."""
    options, least = ranked(problem, target)
    return options if options and least <= WORTHWHILE * _cycles_apart(problem, target) else []


@lru_cache(4096)
def ranked(problem: Problem, target: Target) -> tuple[list[PatchTile], float]:
    """With the cycles of the first."""
    options, table = _table(problem.product.engine, target)
    numbers, shapes = shapes_of(problem, table, target)
    cost = cycles(problem, table[:, numbers], shapes, target, target.patch)
    return best_of(options, numbers, shapes, cost)


def best_of(
    options: list[Tile], numbers: Array, shapes: Array, cost: Array
) -> tuple[list[PatchTile], float]:
    best = np.argsort(cost, kind="stable")[: min(occupancy.CANDIDATES, np.isfinite(cost).sum())]
    pairs = zip(numbers[best], shapes.T[best].tolist(), strict=True)
    tiles = [PatchTile(options[i], (down, across), height) for i, (down, across, height) in pairs]
    return tiles, cost.min(initial=math.inf)


@cache
def _table(engine: Engine, target: Target) -> tuple[list[Tile], Array]:
    options = [
        replace(tile, passes=1)
        for tile in engine.tiles(target.capabilities)
        if tile.buffers
        and tile.columns <= MAX_COLUMNS
        and tile.threads % (tile.columns // QUAD) == 0
    ]
    return options, matmul_costs.tabulate(options)


def shapes_of(problem: Problem, table: Array, target: Target) -> tuple[Array, Array]:
    """Tiles of a table, and regions that fill their rows: blocks down, across, and their height."""
    rows, columns, depth, threads, *_, shared = table
    window, (stride, span) = problem.window, problem.vertical
    fits = (
        shared + staged_weights(window, columns)
    ) * VECTOR_BYTES <= target.capabilities.shared_bytes
    fits &= (depth < 2 * problem.product.depth) | (depth == depth.min())
    numbers, shapes = [], []
    for width, height in itertools.product(_widths(window.output[1]), HEIGHTS):
        if height > 1 and not window.can_unroll(height, 1):
            continue
        most = ((rows // problem.patch((1, width))[1] - span) // stride + 1) // height
        down = _evened(ceil_div(window.output[0], height), np.maximum(most, 1))
        own_pixels = np.ceil(down * width * columns / QUAD / threads) * height
        (found,) = np.nonzero(fits & (most >= 1) & (own_pixels <= MAX_OWN_PIXELS))
        numbers.append(found)
        shapes.append(np.stack(np.broadcast_arrays(down[found], width, height)))
    return np.concatenate(numbers), np.concatenate(shapes, axis=1)


def staged_weights(window: window_costs.Problem, columns: Any) -> Any:
    """In vectors."""
    return window.weighted * math.prod(window.taps) * columns // QUAD


def regions_of(window: window_costs.Problem, shapes: Array) -> Any:
    (lines, width), (down, across, height) = window.output, shapes
    return window.planes * np.ceil(lines / (down * height)) * np.ceil(width / across)


def _widths(line: int) -> list[int]:
    """Of regions: near a power of two, or a line that is halved again and again."""
    powers = 1 << np.arange(line.bit_length() + 1)
    widths = np.union1d(_evened(line, powers), -(-line // powers))
    return [int(width) for width in widths if min(2, line) <= width <= MAX_WIDTH]


def _evened(length: int, most: Array) -> Array:
    """The least piece that cuts a length into as few pieces as `most` does."""
    pieces: Array = np.ceil(length / np.ceil(length / most)).astype(int)
    return pieces


def cycles(
    problem: Problem, table: Array, shapes: Array, target: Target, rates: PatchRates
) -> Array:
    """For each tile of a table, with its column of `shapes`."""
    (_, columns, _, threads, *_), (down, across, height) = table, shapes
    window, regions = problem.window, regions_of(problem.window, shapes)
    product_rates = target.matmul[problem.product.engine.name]._replace(launch=0)
    patches = problem.product._replace(items=regions, rows=1)
    multiplying = matmul_costs.cycles(patches, table, np.ones(1), target, product_rates)

    taps, slots = math.prod(window.taps), down * across * columns / QUAD
    loads = window.lines(height) * window.taps[0] + window.weighted * taps
    operations = height * taps * QUAD
    work = np.hypot(loads * rates.load, operations * rates.operation) + height * rates.pixel
    own_work = np.ceil(slots / threads) * (operations + loads + 32 * height) * rates.code
    load = np.ceil(regions * np.ceil(window.channels / columns) / target.cores)
    sliding: Array = own_work + load * (slots * work + rates.wave)
    return rates.launch + multiplying * rates.product + sliding


@lru_cache(4096)
def product_cycles(product: matmul_costs.Problem, target: Target) -> float:
    """As a kernel of its own."""
    tile = matmul_costs.candidates(product, (product.rows,), target)[0]
    table, rates = matmul_costs.tabulate([tile]), target.matmul[product.engine.name]
    return float(matmul_costs.cycles(product, table, np.array([tile.splits]), target, rates)[0])


@lru_cache(4096)
def _cycles_apart(problem: Problem, target: Target) -> float:
    return product_cycles(problem.product, target) + window_costs.least_cycles(
        problem.window, target
    )
