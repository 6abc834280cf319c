"""The ways to share a matrix-vector product among threads, ranked by a model of their time."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div, round_up
from onnx2gpu.targets import MatvecRates, Target

LANES = 8
MAX_COLUMNS, MAX_SUMS, MAX_FETCHED_WORDS = 16, 64, 96
"""That a thread keeps in registers."""
_WORD_BITS, _HALF_BITS = 32, 16


class MatvecTile(NamedTuple):
    columns: int
    """Of the result, for each thread."""
    workers: int
    """Threads that share K."""
    groups: int
    """Of workers, in a workgroup. Each has columns of its own."""
    batch: int
    """Vectors whose loads a thread has in flight."""

    @property
    def threads(self) -> int:
        return self.workers * self.groups


class Problem(NamedTuple):
    rows: int
    columns: int
    vectors: int
    """Along K."""
    bits: int
    """Of a weight."""
    products: int
    stages: int
    """Sums over a row of A that come first."""

    def fetched_words(self, tile: MatvecTile) -> float:
        return tile.batch * tile.columns * self.products * LANES * self.bits / _WORD_BITS


@lru_cache(4096)
def candidates(problem: Problem, target: Target) -> list[MatvecTile]:
    capabilities = target.capabilities
    subgroup = capabilities.subgroup_size or 1
    workers = [subgroup * n for n in (1, 2, 3, 4, 6, 7, 8, 12, 16)]
    fewest = next(n for n in workers if n >= 4 * problem.rows)

    def fits(tile: MatvecTile) -> bool:
        iterations = ceil_div(problem.vectors, tile.workers)
        is_least = (tile.columns, tile.batch) == (4, 1)
        return (
            tile.columns <= min(subgroup, MAX_COLUMNS // problem.products)
            and problem.rows * tile.columns <= tile.workers
            and tile.threads <= min(capabilities.max_threads, 512)
            and (tile.workers < problem.vectors + subgroup or tile.workers <= fewest)
            and tile.batch <= iterations
            and problem.products * problem.rows * tile.columns <= MAX_SUMS
            and (problem.fetched_words(tile) <= MAX_FETCHED_WORDS or is_least)
        )

    if capabilities.software:  # where small shaders compile sooner
        return [MatvecTile(4, ceil_div(4 * max(problem.rows, 4), subgroup) * subgroup, 2, 1)]
    options = itertools.product((4, 8, 16), workers, (1, 2, 4), (1, 2, 4))
    return sorted(
        filter(fits, itertools.starmap(MatvecTile, options)),
        key=lambda tile: cycles(problem, tile, target, target.matvec),
    )


def cycles(problem: Problem, tile: MatvecTile, target: Target, rates: MatvecRates) -> float:
    core = target.multiprocessor
    groups = ceil_div(problem.columns, tile.columns * tile.groups)
    iterations = round_up(ceil_div(problem.vectors, tile.workers), tile.batch)
    sums = problem.products * problem.rows * tile.columns
    decoding = rates.quantized if problem.bits < _HALF_BITS else rates.dense
    vector_work = problem.products * tile.columns * (decoding + problem.rows * rates.product)
    vector_work += problem.rows * rates.a
    terms = problem.rows * problem.stages * iterations * rates.term
    once = terms + sums * rates.shuffle + rates.thread
    own_work = iterations * vector_work + once
    # A kernel this short finds none of its instructions in a cache.
    code = (tile.batch * vector_work + once) * rates.code

    warps = ceil_div(groups, target.cores) * tile.threads / core.subgroup
    registers = rates.registers + sums + problem.fetched_words(tile) * rates.held
    registers += tile.batch * rates.held_a
    allowed = min(core.thread_registers, core.registers / tile.threads)
    spilling = 1 + max(registers - allowed, 0) * rates.spill
    resident = max(min(core.registers / registers, core.threads) // tile.threads, 1)
    waves = math.ceil(ceil_div(groups, target.cores) / resident)
    barriers = (1 + problem.stages) * (tile.workers > core.subgroup) * rates.barrier
    latency = waves * (iterations / tile.batch * rates.wait + own_work * rates.serial + barriers)
    nbytes = problem.products * problem.columns * problem.vectors * problem.bits
    reading = nbytes * rates.byte / min(groups, target.cores)
    times = latency, warps * own_work, reading
    busy = float(sum(time**rates.overlap for time in times) ** (1 / rates.overlap))
    return rates.launch + code + busy * spilling
