"""What the cost models of matrix kernels share. They take numbers or arrays of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onnx2gpu.planner.mma.engine import Tile
from onnx2gpu.targets import ConvolutionRates, MatmulRates, Target
from onnx2gpu_runtime.plan import Array

AnyTile = TypeVar("AnyTile", bound=Tile)

CANDIDATES = 48
SCHEDULERS = 4
"""Of a multiprocessor. Each has its own subgroups and its own matrix unit."""


class Occupancy(NamedTuple):
    load: Any
    """The workgroups of the busiest multiprocessor."""
    waves: Any
    """In how many turns it runs them."""
    spilling: Any
    """The factor by which a lack of registers slows them."""


def occupancy(
    target: Target, groups: Any, threads: Any, registers: Any, shared_vectors: Any, spill: float
) -> Occupancy:
    core = target.multiprocessor
    allowed = np.minimum(core.thread_registers, core.registers / threads)
    resident = np.minimum(
        core.registers / threads / np.minimum(registers, allowed),
        core.shared_vectors / shared_vectors,
    )
    load = np.ceil(groups / target.cores)
    waves = np.ceil(load / np.floor(np.clip(resident, 1, core.threads / threads)))
    return Occupancy(load, waves, 1 + np.maximum(registers - allowed, 0) * spill)


def cheapest(options: Sequence[AnyTile], splits: Sequence[int], cost: Array) -> list[AnyTile]:
    """The best few of finite cost, best first. `cost` has a row for each number of splits."""
    order = np.argsort(cost, axis=None, kind="stable")[:CANDIDATES]
    best = (divmod(index, len(options)) for index in order if np.isfinite(cost.flat[index]))
    return [replace(options[tile], splits=splits[split]) for split, tile in best]


def joining(splits: Any, results: Any, load: Any, rates: MatmulRates | ConvolutionRates) -> Any:
    """What split-K adds."""
    return (splits > 1) * (rates.split + results * (splits + load) * rates.partial)


def overlapped(power: float, *times: Any) -> Any:
    """Between the longest of some times and their sum."""
    return sum(time**power for time in times) ** (1 / power)
