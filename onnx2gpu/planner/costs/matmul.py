"""Ranks the tiles for a product by a model of the time that each takes.

The model counts what a multiprocessor must load, stage and multiply, and the latencies that it
cannot hide.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from onnx2gpu.planner.costs.occupancy import cheapest, joining, occupancy, overlapped
from onnx2gpu.planner.mma.engine import Engine, Tile
from onnx2gpu.targets import MatmulRates, Target
from onnx2gpu_runtime.plan import Array

SPLITS = (1, 2, 3, 4, 6, 8, 16)


class Reading(NamedTuple):
    """What it takes to load one vector of an operand."""

    loads: int
    itemsize: float
    is_weight: bool
    is_window: bool
    unpacks: bool = False
    """Whether it makes halves of codes."""


class Problem(NamedTuple):
    items: int
    rows: int
    columns: int
    depth: int
    engine: Engine
    can_split: bool
    readings: tuple[Reading, Reading]
    period: int
    """As `MatMul.period`."""
    epilogue: float = 1
    """Its work, where that is much more than a bias and an activation."""


@lru_cache(4096)
def candidates(problem: Problem, likely_rows: tuple[int, ...], target: Target) -> list[Tile]:
    """The best few over some numbers of rows, best first."""
    options, table = _table(problem.engine, target)
    rates = target.matmul[problem.engine.name]
    splits = np.array(SPLITS if problem.can_split else [1])[:, None]
    variants = (problem._replace(rows=rows) for rows in likely_rows)
    cost = np.log([cycles(variant, table, splits, target, rates) for variant in variants]).sum(0)
    return cheapest(options, SPLITS, cost)


def tabulate(options: list[Tile]) -> Array:
    rows = [
        (
            t.rows,
            t.columns,
            t.depth,
            t.threads,
            *t.fragments,
            *t.warps,
            t.buffers > 0,
            t.skew,
            t.passes,
            t.shared_vectors,
        )
        for t in options
    ]
    return np.array(rows, np.float64).T.copy()


@cache
def _table(engine: Engine, target: Target) -> tuple[list[Tile], Array]:
    options = engine.tiles(target.capabilities)
    return options, tabulate(options)


def cycles(
    problem: Problem, table: Array, splits: Array, target: Target, rates: MatmulRates
) -> Array:
    """For each tile of a table. Infinite where K is too short for the splits."""
    (
        rows,
        columns,
        depth,
        threads,
        down,
        across,
        deep,
        tall,
        wide,
        k_warps,
        ahead,
        skew,
        passes,
        shared,
    ) = table
    engine, (a, b), core = problem.engine, problem.readings, target.multiprocessor
    all_steps = np.ceil(problem.depth / depth)
    steps = np.ceil(all_steps / splits)
    count = problem.items * np.ceil(problem.rows / rows) * np.ceil(problem.columns / columns)

    # What a workgroup does in one step. Warps on matrices load for themselves.
    direct = not engine.stages_operands
    vectors_a = rows * depth / engine.operand_lanes * (wide * engine.copies if direct else 1)
    vectors_b = columns * depth / engine.operand_lanes * (tall * engine.copies if direct else 1)
    loading = issuing = held = np.zeros_like(rows)
    in_period = (deep % problem.period == 0) & (problem.period > 1)
    windowing = rates.window * np.where(in_period, rates.in_period, 1)
    for vectors, reading in ((vectors_a, a), (vectors_b, b)):
        gathers = reading.loads >= engine.operand_lanes
        vector_bytes = engine.operand_lanes * reading.itemsize * (1 if gathers else reading.loads)
        converts = direct and not reading.is_weight and (reading.itemsize > 2 or reading.loads > 1)
        loading = loading + vectors * (
            vector_bytes * rates.load_byte + gathers * reading.loads * rates.gather
        )
        work = (
            reading.loads * (rates.address + reading.is_window * windowing + ahead * rates.copy)
            + converts * rates.convert
            + reading.unpacks * rates.unpack
        )
        issuing = issuing + vectors * work
        held = held + vectors / threads * (reading.loads if gathers else vector_bytes / 4)
        held += (
            np.ceil(vectors / threads) * reading.loads * reading.is_window * core.window_registers
        )
    if not direct:
        loading = loading + (rows * wide + columns * tall) * depth * rates.load_byte / 16
    reuse = rates.window_reuse if a.is_window else 1
    filling = (rows * a.itemsize * reuse + columns * b.itemsize) * depth * rates.fill_byte
    cached = (rows * a.itemsize * reuse + columns * b.itemsize) * depth * skew
    filling = filling * (1 + (cached / rates.cache) ** 2)
    multiplying = rows * columns * depth * (2 * engine.limbs - 1) * rates.product
    step = overlapped(rates.overlap, loading, issuing + multiplying, filling)

    results = rows * columns
    finish = (
        results * (k_warps * 4 * rates.staged_byte + rates.stored * problem.epilogue) + rates.group
    )
    held = held * np.where(ahead, 1, rates.transient)
    registers = (
        results * k_warps / threads + held + rates.registers + 4 * (down + across) * engine.limbs
    )
    # With few rows of fragments, compilers keep more of the limbs' partial sums in flight.
    registers += (engine.limbs - 1) * rates.limbs / down
    load, waves, spilling = occupancy(
        target, count * splits, threads, registers, shared, rates.spill
    )

    own_work = (issuing + multiplying) * core.subgroup / threads * rates.serial
    own_results = np.ceil(results / engine.lanes / threads)
    unskewed = np.where(steps >= skew, skew**-rates.skew, skew)
    latency = (
        steps * ((rates.step + (1 - ahead) * deep * rates.wait) * unskewed + own_work)
        + passes * rates.band
        + own_results * rates.result * problem.epilogue
    )
    busy = overlapped(rates.overlap, load * (steps * step + finish), waves * (latency + rates.wave))
    code = deep * (down + across) * (1 + ahead * (steps > 1)) * rates.code
    total = rates.launch + code + busy * spilling + joining(splits, results, load, rates)
    return np.where(all_steps >= splits, total, np.inf)
