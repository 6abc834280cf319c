"""The patches that have all channels and so can go on to a product, ranked by their time."""

import itertools
import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.costs import matmul as matmul_costs
from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.costs import window as window_costs
from onnx2gpu.planner.costs.patch import QUAD, PatchTile
from onnx2gpu.planner.mma.engine import Engine, Tile
from onnx2gpu.planner.storage import VECTOR_BYTES
from onnx2gpu.targets import Target
from onnx2gpu_runtime.plan import Array

MAX_THREADS = 640
MAX_FRAGMENTS, MAX_HELD_SLICES = 8, 8
"""Of the first product's sums, and of the second's weights, that a warp holds."""
_SIDES, _DEPTHS, _K_WARPS = (1, 2, 3, 4, 6), (1, 2, 3, 4), (1, 2, 3, 4)
_REGISTERS, _BANDS, _ENOUGH_RESIDENT = 112, 5, 4
"""A workgroup waits about as long as for so many bands, and so many resident ones hide that."""


class Problem(NamedTuple):
    patch: patch_costs.Problem
    outputs: int


class Projection(NamedTuple):
    """As `projection.glsl` takes it. The cost model has arrays in the place of the numbers."""

    jobs: tuple[Any, Any, Any]
    rounds: Any
    steps: Any
    stride: int
    shared_vectors: Any


def projection(
    problem: Problem, pixels: Any, threads: Any, columns: Any, target: Target
) -> Projection:
    """For a region of so many pixels, in a tile of so many threads and columns."""
    engine, window = problem.patch.product.engine, problem.patch.window
    down, across = -(-pixels // engine.rows), ceil_div(problem.outputs, engine.columns)
    warps, slices = threads // engine.warp, ceil_div(window.channels, engine.depth)
    rows, stride = down * engine.rows, across * engine.columns // QUAD | 1
    operand = rows * (columns // QUAD | 1)
    with_room = (_room(window, columns, target) - operand) // (rows * stride)
    steps = -(-slices // np.clip(np.minimum(warps // (down * across), with_room), 1, slices))
    shares = -(-slices // steps)
    rounds = -(-down * across * shares // warps)
    return Projection(
        (down, across, shares), rounds, steps, stride, operand + shares * rows * stride
    )


def _room(window: window_costs.Problem, columns: Any, target: Target) -> Any:
    """The vectors of shared memory that the window's weights leave."""
    vectors = target.capabilities.shared_bytes // VECTOR_BYTES
    return vectors - patch_costs.staged_weights(window, columns)


@lru_cache(4096)
def ranked(problem: Problem, target: Target) -> tuple[list[PatchTile], float]:
    """Best first, with the cycles of the first."""
    patch, engine = problem.patch, problem.patch.product.engine
    options, table = _table(engine, ceil_div(patch.window.channels, engine.columns), target)
    if not options:
        return [], math.inf
    numbers, shapes = patch_costs.shapes_of(patch, table, target)
    cost = cycles(problem, table[:, numbers], shapes, target)
    return patch_costs.best_of(options, numbers, shapes, cost)


@cache
def _table(engine: Engine, fragments: int, target: Target) -> tuple[list[Tile], Array]:
    """Tiles that are so many fragments wide, or a few more."""
    sides, depths = (_SIDES, _DEPTHS) if not target.capabilities.software else ((1, 2), (1,))
    tiles = (
        Tile(engine, (down, across, deep), (tall, ceil_div(fragments, across), k_warps), 1, 1)
        for down, across, tall in itertools.product(sides, repeat=3)
        for deep, k_warps in itertools.product(depths, _K_WARPS)
        if down * across <= MAX_FRAGMENTS and deep * (down + across) <= 2 * MAX_FRAGMENTS
    )
    most_threads = min(MAX_THREADS, target.capabilities.max_threads)
    options = [
        tile
        for tile in tiles
        if tile.threads <= most_threads
        and tile.threads % (tile.columns // QUAD) == 0
        and tile.shared_vectors * VECTOR_BYTES <= target.capabilities.shared_bytes
    ]
    return options, matmul_costs.tabulate(options)


def cycles(problem: Problem, table: Array, shapes: Array, target: Target) -> Array:
    """For each tile of a table, with its column of `shapes`. Infinite if there is no room."""
    (_, columns, _, threads, *_), pixels = table.astype(int), shapes.prod(0)
    patch, window, engine = problem.patch, problem.patch.window, problem.patch.product.engine
    own, rates = projection(problem, pixels, threads, columns, target), target.matmul[engine.name]
    held = own.rounds * own.steps * engine.limbs
    fits = (held <= MAX_HELD_SLICES) & (own.shared_vectors <= _room(window, columns, target))

    weights = problem.outputs * window.channels * 2 * engine.limbs
    latency = rates.band + 2 * held * rates.code + weights * rates.fill_byte
    converting = math.prod(own.jobs) * own.steps * engine.rows * engine.depth / engine.lanes
    work = converting * rates.convert + pixels * problem.outputs * rates.stored
    load = np.ceil(patch_costs.regions_of(window, shapes) / target.cores)
    resident = np.maximum(target.multiprocessor.registers // (_REGISTERS * threads), 1)
    exposed = np.maximum(1 - resident / _ENOUGH_RESIDENT, 0) * _BANDS * rates.band
    stalls = (np.ceil(load / resident) - 1) * exposed
    patching = patch_costs.cycles(patch, table, shapes, target, target.patch)
    return np.where(fits, patching + latency + load * work + stalls, np.inf)
