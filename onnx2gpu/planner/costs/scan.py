"""How many threads share each row of a scan."""

from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div, power_of_two_within
from onnx2gpu.targets import Target

LANES = 4
THREADS, SOFTWARE_THREADS = 512, 64
LEAST_THREADS = 128
SECTOR = 8
"""This many neighbouring threads make good use of what they read."""
EXCHANGE_BYTES = 32
"""Of shared memory for each thread, at most."""


class Problem(NamedTuple):
    rows: int
    columns: int
    """In vectors."""
    along_row: bool
    """Whether a row is contiguous in memory."""


class ScanTile(NamedTuple):
    threads: int
    workers: int
    """Threads on each row."""


def tile_for(problem: Problem, target: Target) -> ScanTile:
    (rows, columns, along_row), capabilities = problem, target.capabilities
    most = min(THREADS, capabilities.max_threads, capabilities.shared_bytes // EXCHANGE_BYTES)
    threads = SOFTWARE_THREADS if capabilities.software else most
    wanted = ceil_div(target.cores * target.multiprocessor.busy_threads, rows)
    if along_row:
        workers = min(max(wanted, 4 * SECTOR), 2 * columns - 1, threads)
    else:
        workers = min(wanted, columns, threads // min(SECTOR, rows))
    workers = power_of_two_within(workers)
    if along_row and not capabilities.software:  # More rows would only wait at the same barriers.
        threads = min(threads, max(workers, LEAST_THREADS))
    return ScanTile(threads, workers)
