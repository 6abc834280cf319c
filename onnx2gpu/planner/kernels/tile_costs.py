"""Ranks the tiles for a product by a model of the time that each takes.

The model counts what a multiprocessor must load, stage and multiply, and the latencies that it
cannot hide. Its rates are fitted by `benchmarks/fit_costs.py`.
"""

from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from onnx2gpu.planner.engines import Engine
from onnx2gpu.planner.kernels.threads import TYPICAL_SUBGROUP
from onnx2gpu.planner.kernels.tiles import Tile, tiles
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.plan import Array

CANDIDATES = 48
SPLITS = (1, 2, 3, 4, 6, 8, 16)
REGISTER_FILE, MAX_REGISTERS = 65_536, 255
SHARED_VECTORS = 12_000
"""What a multiprocessor is taken to have."""


class Reading(NamedTuple):
    """What it takes to load one vector of an operand."""

    loads: int
    itemsize: int
    is_weight: bool
    is_window: bool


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


class Rates(NamedTuple):
    """In cycles."""

    launch: float
    group: float
    wave: float
    step: float
    wait: float
    band: float
    result: float
    serial: float
    load_byte: float
    gather: float
    address: float
    window: float
    in_period: float
    copy: float
    convert: float
    fill_byte: float
    window_reuse: float
    product: float
    staged_byte: float
    stored: float
    split: float
    partial: float
    spill: float
    registers: float
    transient: float
    code: float
    overlap: float


MATRIX_RATES = Rates(
    launch=6370.0,
    group=2.06,
    wave=109.0,
    step=414.0,
    wait=114.0,
    band=1010.0,
    result=473.0,
    serial=6.42,
    load_byte=0.00972,
    gather=0.0374,
    address=0.0143,
    window=0.133,
    in_period=0.404,
    copy=0.0101,
    convert=0.582,
    fill_byte=0.0178,
    window_reuse=0.714,
    product=0.00101,
    staged_byte=0.0399,
    stored=0.119,
    split=3930.0,
    partial=0.0697,
    spill=0.00354,
    registers=26.5,
    transient=0.713,
    code=127.0,
    overlap=2.96,
)
FMA_RATES = Rates(
    launch=8140.0,
    group=31.5,
    wave=387.0,
    step=223.0,
    wait=1.0,
    band=114.0,
    result=64.3,
    serial=0.174,
    load_byte=0.0497,
    gather=0.137,
    address=0.0294,
    window=0.0653,
    in_period=1.0,
    copy=0.001,
    convert=0.3,
    fill_byte=0.00614,
    window_reuse=0.428,
    product=0.0239,
    staged_byte=0.0228,
    stored=0.226,
    split=2110.0,
    partial=0.112,
    spill=0.01,
    registers=30.0,
    transient=1.0,
    code=1.23,
    overlap=3.13,
)


def rates_of(engine: Engine) -> Rates:
    return MATRIX_RATES if engine.matrix_type else FMA_RATES


@lru_cache(4096)
def candidates(
    problem: Problem, likely_rows: tuple[int, ...], capabilities: Capabilities
) -> list[Tile]:
    """The best few over some numbers of rows, best first."""
    options, table = _table(problem.engine, capabilities)
    rates = rates_of(problem.engine)
    splits = np.array(SPLITS if problem.can_split else [1])[:, None]
    variants = (problem._replace(rows=rows) for rows in likely_rows)
    cores = capabilities.multiprocessors
    cost = np.log([cycles(variant, table, splits, cores, rates) for variant in variants]).sum(0)
    order = np.argsort(cost, axis=None, kind="stable")[:CANDIDATES]
    best = (divmod(index, len(options)) for index in order if np.isfinite(cost.flat[index]))
    return [replace(options[tile], splits=SPLITS[split]) for split, tile in best]


def tabulate(options: list[Tile]) -> Array:
    rows = [
        (
            t.rows,
            t.columns,
            t.depth,
            t.threads,
            *t.fragments,
            *t.teams,
            t.buffers > 0,
            t.passes,
            t.shared_vectors,
        )
        for t in options
    ]
    return np.array(rows, np.float64).T.copy()


@cache
def _table(engine: Engine, capabilities: Capabilities) -> tuple[list[Tile], Array]:
    options = tiles(engine, capabilities)
    return options, tabulate(options)


def cycles(problem: Problem, table: Array, splits: Array, cores: int, rates: Rates) -> Array:
    """For each tile of a table. Infinite where K is too short for the splits."""
    rows, columns, depth, threads, down, across, deep, tall, wide, layers, ahead, passes, shared = (
        table
    )
    engine, (a, b) = problem.engine, problem.readings
    all_steps = np.ceil(problem.depth / depth)
    steps = np.ceil(all_steps / splits)
    count = problem.items * np.ceil(problem.rows / rows) * np.ceil(problem.columns / columns)

    # What a workgroup does in one step. Teams on matrices load for themselves.
    direct = engine.matrix_type is not None
    vectors_a = rows * depth / engine.lanes * (wide if direct else 1)
    vectors_b = columns * depth / engine.lanes * (tall if direct else 1)
    loading = issuing = held = np.zeros_like(rows)
    in_period = (deep % problem.period == 0) & (problem.period > 1)
    windowing = rates.window * np.where(in_period, rates.in_period, 1)
    for vectors, reading in ((vectors_a, a), (vectors_b, b)):
        gathers = reading.loads >= engine.lanes
        vector_bytes = engine.lanes * reading.itemsize * (1 if gathers else reading.loads)
        converts = direct and not reading.is_weight and (reading.itemsize > 2 or reading.loads > 1)
        loading = loading + vectors * (
            vector_bytes * rates.load_byte + gathers * reading.loads * rates.gather
        )
        work = (
            reading.loads * (rates.address + reading.is_window * windowing + ahead * rates.copy)
            + converts * rates.convert
        )
        issuing = issuing + vectors * work
        held = held + vectors / threads * (reading.loads if gathers else vector_bytes / 4)
    if not direct:
        loading = loading + (rows * wide + columns * tall) * depth * rates.load_byte / 16
    reuse = rates.window_reuse if a.is_window else 1
    filling = (rows * a.itemsize * reuse + columns * b.itemsize) * depth * rates.fill_byte
    multiplying = rows * columns * depth * (2 * engine.parts - 1) * rates.product
    step = _overlapped(rates, loading, issuing + multiplying, filling)

    results = rows * columns
    finish = results * (layers * 4 * rates.staged_byte + rates.stored) + rates.group
    held = held * np.where(ahead, 1, rates.transient)
    registers = (
        results * layers / threads + held + rates.registers + 4 * (down + across) * engine.parts
    )
    allowed = np.minimum(MAX_REGISTERS, REGISTER_FILE / threads)
    spilling = 1 + np.maximum(registers - allowed, 0) * rates.spill
    resident = np.minimum(
        REGISTER_FILE / threads / np.minimum(registers, allowed), SHARED_VECTORS / shared
    )
    load = np.ceil(count * splits / cores)
    waves = np.ceil(load / np.floor(np.clip(resident, 1, 2048 / threads)))

    own_work = (issuing + multiplying) * TYPICAL_SUBGROUP / threads * rates.serial
    own_results = np.ceil(results / engine.lanes / threads)
    latency = (
        steps * (rates.step + (1 - ahead) * deep * rates.wait + own_work)
        + passes * rates.band
        + own_results * rates.result
    )
    busy = _overlapped(rates, load * (steps * step + finish), waves * (latency + rates.wave))
    joining = (splits > 1) * (rates.split + results * (splits + load) * rates.partial)
    code = deep * (down + across) * (1 + ahead * (steps > 1)) * rates.code
    return np.where(all_steps >= splits, rates.launch + code + busy * spilling + joining, np.inf)


def _overlapped(rates: Rates, *times: Array) -> Array:
    """Between the longest of some times and their sum."""
    total: Array = sum(time**rates.overlap for time in times) ** (1 / rates.overlap)
    return total
