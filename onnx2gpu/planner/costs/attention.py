"""The ways to share attention among subgroups, ranked by a model of the time that each takes."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.costs.occupancy import SCHEDULERS, occupancy, overlapped
from onnx2gpu.planner.mma.flash import Flash
from onnx2gpu.planner.storage import VECTOR_BYTES
from onnx2gpu.targets import AttentionRates, Target

LEAST_LAGGING_STEPS = 8
_MOST_LAGGING_WIDTH = 64
_SHAPES = (1, 2, 3), (1, 2, 3, 4, 6, 8), (1, 2, 4)
_SOFTWARE_SHAPES = (1,), (2, 4), (1, 2)
_MOST_WARPS = 12
_MOST_HELD_REGISTERS = 170
"""For a thread's queries and results."""
_HOISTED_COPIES = 4
"""A compiler that hoists loads needs so many times those registers, or it spills."""
_MOST_FETCHED_VECTORS = 16
"""Of a step's keys and values, for each thread."""


class AttentionTile(NamedTuple):
    fragments: int
    """Of queries, for each warp."""
    query_warps: int
    """With different queries."""
    key_warps: int
    """Warps that share the keys. Each takes one block of them in a step."""
    buffers: int
    """Steps of keys and values that shared memory holds."""
    chunks: int
    """The results leave through shared memory, in this many pieces of their width."""


class Problem(NamedTuple):
    items: int
    queries: int
    keys: int
    depth: int
    """Of queries and keys, in whole slices."""
    width: int
    """Of the values that a workgroup has, in whole fragments."""
    parts: int
    """Workgroups that share the width. Each finds the same weights."""
    is_causal: bool
    engine: Flash
    rounds: bool = False
    """Whether weights are quantised. A warp then needs the sums of whole rows first."""


class Shared(NamedTuple):
    """The layout of shared memory, in vectors. Odd strides put neighbouring rows in other banks."""

    query_stride: int
    key_stride: int
    value_stride: int
    result_stride: int
    score_stride: int
    scores: int
    """Where the products of queries and keys start, if they pass through."""
    vectors: int


def shared_layout(problem: Problem, tile: AttentionTile) -> Shared:
    """The queries use it first, then each step's keys and values, and last the results."""
    engine, warps = problem.engine, tile.query_warps * tile.key_warps
    rows, keys = tile.fragments * engine.rows, tile.key_warps * engine.depth
    value_rows, length = (keys, problem.width)[:: 1 if engine.transposes_values else -1]
    lengths = problem.depth // problem.parts, problem.depth, length
    query_stride, key_stride, value_stride = (n // engine.lanes | 1 for n in lengths)
    result_stride, score_stride = problem.width // tile.chunks // 4 | 1, engine.depth // 4 | 1
    steps = tile.buffers * engine.limbs * (keys * key_stride + value_rows * value_stride)
    scores = 0 if engine.sums_lie_as_a else warps * rows * score_stride
    queries = engine.limbs * tile.query_warps * rows * query_stride
    vectors = max(queries, steps + scores, warps * engine.rows * result_stride)
    return Shared(
        query_stride, key_stride, value_stride, result_stride, score_stride, steps, vectors
    )


def lags(problem: Problem, tile: AttentionTile) -> bool:
    """Whether values lag a step behind keys, which takes more registers and one more step."""
    engine = problem.engine
    is_long = problem.keys >= LEAST_LAGGING_STEPS * tile.key_warps * engine.depth
    is_light = engine.limbs == 1 and max(problem.depth, problem.width) <= _MOST_LAGGING_WIDTH
    return (
        is_long and is_light and engine.sums_lie_as_a and not (problem.is_causal or problem.rounds)
    )


def tiles(problem: Problem, target: Target) -> list[AttentionTile]:
    """Each shape that fits, with the fewest chunks and then the most buffers."""
    engine, capabilities = problem.engine, target.capabilities
    fragments = problem.width // engine.columns
    chunks = [n for n in range(1, fragments + 1) if fragments % n == 0]

    def fits(tile: AttentionTile) -> bool:
        warps = tile.query_warps * tile.key_warps
        statistics = warps * tile.fragments * engine.rows + 1
        vectors = shared_layout(problem, tile).vectors + statistics
        held, core = _held_registers(problem, tile), target.multiprocessor
        return (
            not (core.hoists_loads and _HOISTED_COPIES * held > core.thread_registers)
            and (tile.key_warps == 1 or not problem.rounds)
            and warps <= min(_MOST_WARPS, capabilities.max_threads // engine.warp)
            and vectors * VECTOR_BYTES <= capabilities.shared_bytes
            and (tile.fragments == 1 or held <= _MOST_HELD_REGISTERS)
            and (capabilities.software or _fetched_vectors(problem, tile) <= _MOST_FETCHED_VECTORS)
        )

    found: list[AttentionTile] = []
    for shape in itertools.product(*(_SOFTWARE_SHAPES if capabilities.software else _SHAPES)):
        options = (AttentionTile._make((*shape, buffers, n)) for n in chunks for buffers in (2, 1))
        found += itertools.islice(filter(fits, options), 1)
    return found


@lru_cache(1024)
def candidates(problem: Problem, target: Target) -> list[AttentionTile]:
    return sorted(
        tiles(problem, target), key=lambda x: cycles(problem, x, target, target.attention)
    )


def _held_registers(problem: Problem, tile: AttentionTile) -> float:
    engine = problem.engine
    words = problem.width + problem.depth * engine.limbs / 2
    return tile.fragments * engine.rows * words / engine.warp


def _fetched_vectors(problem: Problem, tile: AttentionTile) -> int:
    engine = problem.engine
    vectors = engine.depth * (problem.depth + problem.width) // engine.lanes
    return ceil_div(vectors, tile.query_warps * engine.warp)


def _registers(problem: Problem, tile: AttentionTile, rates: AttentionRates) -> float:
    engine = problem.engine
    fetched = _fetched_vectors(problem, tile) * 4 * engine.limbs
    scores = tile.fragments * engine.rows * engine.depth / engine.warp
    return _held_registers(problem, tile) + fetched + 1.5 * scores + rates.registers


def cycles(problem: Problem, tile: AttentionTile, target: Target, rates: AttentionRates) -> float:
    engine, warps = problem.engine, tile.query_warps * tile.key_warps
    rows, threads = tile.fragments * engine.rows, warps * engine.warp
    keys, both = tile.key_warps * engine.depth, problem.depth + problem.width
    groups = problem.items * problem.parts * ceil_div(problem.queries, rows * tile.query_warps)
    steps = longest = float(ceil_div(problem.keys, keys))
    if problem.is_causal:  # The first queries see only what came before them.
        steps -= min(problem.queries / keys, steps - 1) / 2

    registers = _registers(problem, tile, rates)
    load, waves, spilling = occupancy(
        target, groups, threads, registers, shared_layout(problem, tile).vectors, rates.spill
    )

    # What a warp does in one step, and then a multiprocessor.
    multiplying = rows * engine.depth * both * (2 * engine.limbs - 1) * rates.product
    weighting = rows * engine.depth * rates.logit
    reading = engine.depth * both * engine.limbs * rates.read
    moving = keys * both * engine.limbs * rates.move
    busy_warps = np.ceil(load * warps / SCHEDULERS) * SCHEDULERS
    times = busy_warps * multiplying, busy_warps * weighting, load * (warps * reading + moving)
    step = overlapped(rates.overlap, *times)

    own_work = (multiplying + weighting + reading + moving / warps) * rates.serial
    own_step = rates.step + (3 - tile.buffers) * rates.barrier + own_work
    own_results = math.ceil(rows * problem.width / engine.lanes / engine.warp)
    ends = rates.ends + tile.fragments * tile.chunks * rates.band + own_results * rates.result
    latency = waves * ends + max(waves * steps, longest) * own_step
    return float(rates.launch + overlapped(rates.overlap, steps * step, latency) * spilling)
