"""The ways to share a recurrence among threads, ranked by a model of the time that each takes."""

import itertools
from typing import NamedTuple

from onnx2gpu.graph.recurrence import LANES
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.targets import Target

MAX_THREADS, SOFTWARE_THREADS = 512, 64


class RecurrentTile(NamedTuple):
    workers: int
    """Threads on each unit's products."""
    units: int
    """For each workgroup, and likewise `items` of the batch."""
    items: int

    @property
    def threads(self) -> int:
        return self.workers * self.units


class Problem(NamedTuple):
    directions: int
    batch: int
    units: int
    gates: int
    phases: int
    itemsize: int
    """Of a weight."""

    def own_columns(self, tile: RecurrentTile) -> int:
        return ceil_div(ceil_div(self.units, LANES), tile.workers)

    def held_columns(self, tile: RecurrentTile, target: Target) -> int:
        room = target.recurrent.held_weights // self.gates - tile.items
        return max(min(room // LANES, self.own_columns(tile)), 1)


def candidates(problem: Problem, target: Target) -> list[RecurrentTile]:
    capabilities = target.capabilities
    most = min(SOFTWARE_THREADS if capabilities.software else MAX_THREADS, capabilities.max_threads)

    def fits(tile: RecurrentTile) -> bool:
        source = tile.workers * problem.own_columns(tile) * LANES
        numbers = tile.items * (source + problem.gates * tile.threads)
        return (
            tile.threads <= most
            and tile.items <= min(tile.workers, 2 * problem.batch - 1)
            and numbers * max(problem.itemsize, 4) <= capabilities.shared_bytes
        )

    columns = ceil_div(problem.units, LANES)
    workers = {ceil_div(columns, ceil_div(columns, n)) for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}
    units = {min(n, problem.units) for n in (4, 8, 16, 32, 64, problem.units)}
    options = itertools.product(sorted(workers), sorted(units), (1, 2, 4, 8))
    return sorted(
        filter(fits, itertools.starmap(RecurrentTile, options)),
        key=lambda tile: _cycles(problem, tile, target),
    )


def _cycles(problem: Problem, tile: RecurrentTile, target: Target) -> float:
    """Of one step."""
    rates = target.recurrent
    slices, columns = ceil_div(problem.units, tile.units), problem.own_columns(tile)
    groups = problem.directions * ceil_div(problem.batch, tile.items) * slices
    products = columns * LANES * problem.gates * tile.items
    loaded = columns - problem.held_columns(tile, target) * (slices == 1)
    nbytes = loaded * LANES * problem.gates * tile.threads * problem.itemsize
    nbytes += (slices > 1) * tile.items * problem.units * 4
    busy = products * tile.threads / rates.products_per_cycle + nbytes / rates.bytes_per_cycle
    serial = products * rates.product + tile.workers * problem.gates * rates.partial
    return (
        ceil_div(groups, target.cores) * (busy + serial)
        + (slices > 1) * problem.phases * rates.launch
    )
