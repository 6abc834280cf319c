"""The ways to share a reduction among threads, ranked by a model of the time that each takes."""

import math
from functools import lru_cache
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.targets import ReduceRates, Target
from onnx2gpu_runtime.capabilities import Capabilities

BATCH = 4
"""Loads that a thread has in flight."""
MAX_SPLITS = 1024
MAX_WORKERS_WITHOUT_SUBGROUPS = 64
MOMENT_WORDS = 4
"""Three, and one of padding."""


class ReduceTile(NamedTuple):
    rows: int
    """In a workgroup."""
    workers: int
    """Threads of a workgroup on each row."""
    splits: int
    """Workgroups on each row."""


class Problem(NamedTuple):
    """Whichever of rows and columns the lanes run along is counted in vectors."""

    rows: int
    columns: int
    lanes: int
    along_row: bool
    stages: int
    stores_rows: bool
    can_split: bool
    of_moments: bool = False

    @property
    def width(self) -> int:
        """How many results a thread has."""
        return 1 if self.along_row else self.lanes


@lru_cache(4096)
def candidates(
    problem: Problem, subgroup: int | None, shared_bytes: int, target: Target
) -> list[ReduceTile]:
    capabilities = target.capabilities
    most_workers = capabilities.max_threads if subgroup else MAX_WORKERS_WITHOUT_SUBGROUPS
    exchange_bytes = problem.stages * (8 if problem.along_row else 32)
    most_splits = MAX_SPLITS if problem.can_split else 1
    # A thread goes round a few loops over its lanes for each of its columns.
    most_iterations = (capabilities.max_loop_iterations or math.inf) / (16 * (problem.stages + 1))

    def rank(tile: ReduceTile) -> tuple[float, float]:
        iterations = ceil_div(problem.columns, tile.workers * tile.splits)
        return max(iterations - most_iterations, 0), cycles(problem, tile, target, target.reduce)

    def fits(tile: ReduceTile) -> bool:
        if not problem.of_moments:
            return tile.rows * tile.workers * exchange_bytes < shared_bytes
        sharers = tile.workers // _neighbours(problem, tile, subgroup or 1)
        words = tile.rows * sharers * problem.width * MOMENT_WORDS
        return sharers == 1 or 4 * words < shared_bytes

    options = [
        ReduceTile(threads // workers, workers, splits)
        for threads in thread_counts(capabilities)
        for workers in _powers_of_two(min(threads, most_workers, 2 * problem.columns - 1))
        for splits in _powers_of_two(min(most_splits, problem.columns // workers or 1))
    ]
    return sorted(filter(fits, options), key=rank)


def thread_counts(capabilities: Capabilities) -> list[int]:
    counts = (64,) if capabilities.software else (128, 256, 512, 1024)
    return [threads for threads in counts if threads <= capabilities.max_threads]


def _powers_of_two(limit: int) -> list[int]:
    return [1 << exponent for exponent in range(limit.bit_length())]


def _neighbours(problem: Problem, tile: ReduceTile, subgroup: int) -> int:
    """How many of a row's workers are in one subgroup."""
    return min(tile.workers, subgroup if problem.along_row else max(subgroup // tile.rows, 1))


def cycles(problem: Problem, tile: ReduceTile, target: Target, rates: ReduceRates) -> float:
    (rows, workers, splits), core = tile, target.multiprocessor
    groups = ceil_div(problem.rows, rows) * splits
    threads = ceil_div(groups, target.cores) * rows * workers
    iterations = ceil_div(problem.columns, workers * splits)
    revisits = problem.stages - 1 + problem.stores_rows

    neighbours = _neighbours(problem, tile, core.subgroup)
    shuffles, partners = math.log2(neighbours), workers // neighbours - 1
    exchange = shuffles * rates.shuffle + (partners > 0) * rates.barrier + partners * rates.partner
    waits = ceil_div(iterations, BATCH) * rates.wait * (1 + revisits * rates.revisit)
    latency = ceil_div(threads, core.resident_threads) * (waits + problem.stages * exchange)

    run = workers if problem.along_row else min(rows, problem.rows)
    reading = iterations * rates.vector * (1 + rates.scatter / min(run, 8)) * (1 + revisits)
    exchanging = problem.stages * problem.width * (shuffles + partners * problem.stores_rows)
    busy = threads * (reading + exchanging * rates.exchange + rates.thread)
    joining = rates.split + exchange + splits * rates.arrival + rates.wait * (splits // workers)
    return rates.launch + math.hypot(latency, busy) + (splits > 1) * joining
