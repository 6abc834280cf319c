"""How the threads of one workgroup share a small sum, and how long that takes."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.targets import Target

MAX_PREFETCHED = 12
"""Vectors of one level that a thread holds in registers."""


class Level(NamedTuple):
    """As `small_sums.glsl` takes it. Whichever of rows and columns has the lanes is in vectors."""

    rows: int
    columns: int
    lanes: int
    width: int
    """The results in a thread."""
    workers: int
    """Threads on each row."""
    rounds: int
    """Rows for each thread."""

    @property
    def steps(self) -> int:
        return ceil_div(self.columns, self.workers)

    @property
    def prefetches(self) -> bool:
        return self.rounds * self.steps <= MAX_PREFETCHED

    @property
    def instructions(self) -> int:
        """Roughly, of one thread."""
        shuffles = self.width * (self.workers.bit_length() - 1)
        return self.rounds * (self.steps * (2 * self.lanes + 4) + 6 * shuffles + 12 * self.width)


def shared_out(
    rows: int, columns: int, lanes: int, width: int, threads: int, subgroup: int | None
) -> Level:
    """With as many workers as give each thread the least to do."""
    counts = (1 << exponent for exponent in range((subgroup or 1).bit_length()))
    options = (Level(rows, columns, lanes, width, n, ceil_div(rows, threads // n)) for n in counts)
    return min(options, key=lambda level: level.instructions)


def cycles(
    levels: Sequence[Level], nbytes: int, threads: int, groups: int, target: Target
) -> float:
    """What they add to a dispatch, each of whose workgroups reads so many bytes for them."""
    instructions, rates = sum(level.instructions for level in levels), target.window
    waits = 1 + sum(not level.prefetches for level in levels)
    latency = waits * target.reduce.wait + len(levels) * rates.barrier + instructions * rates.code
    load = ceil_div(groups, target.cores) * threads
    waves = ceil_div(load, target.multiprocessor.threads)
    return (
        waves * latency
        + load * instructions * rates.operation
        + nbytes * target.convolution.fill_byte
    )
