"""Sums that a workgroup works out for itself, before its own work or after it."""

from typing import NamedTuple

from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product
from onnx2gpu.planner.costs.small_sums import Level, shared_out
from onnx2gpu.planner.kernels.rows import Rows
from onnx2gpu.planner.spec import Kernel, KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

QUAD = 4
"""Longer vectors along a row would meet in the banks of shared memory."""


class Regions(NamedTuple):
    """Workgroups that each have a run of channels of a region of one image."""

    grid: tuple[Size, Size, Size]
    """Images, regions of each, and runs of channels."""
    channels: int
    """In a run."""
    lanes: int
    """Channels of a thread. Neighbouring threads go along the run."""
    rows: int
    """How many threads have results of each channel. They are the first."""
    threads: int
    shared_bytes: int
    """That the kernel needs besides."""

    @property
    def groups(self) -> Size:
        return product(self.grid)

    @property
    def shared_tensors(self) -> tuple[Storage, Storage]:
        """For the sums of each thread and those of each channel."""
        # An odd count of vectors puts neighbouring channels in different banks.
        shapes = (self.channels, QUAD * (ceil_div(self.rows, QUAD) | 1)), (self.channels,)
        by_thread, by_channel = (Storage(Role.SHARED, FLOAT32, shape) for shape in shapes)
        return by_thread, by_channel


def rows_of(kernel: Kernel) -> Rows:
    return Rows(kernel, most_lanes=(8, QUAD))


def prologue(spec: KernelSpec, threads: int, subgroup: int | None) -> list[Level]:
    return [
        shared_out(int(x.rows.count), int(x.columns.count), x.lanes, x.width, threads, subgroup)
        for x in map(rows_of, spec.producers)
    ]


def partial_levels(sums: KernelSpec, regions: Regions, subgroup: int | None) -> list[Level]:
    """Over the threads, and then over the channels if a second sum weighs those."""
    weighed = ((hint(x.size), regions.channels) for x in sums.anchors[1:])
    return [
        shared_out(rows, ceil_div(columns, QUAD), QUAD, 1, regions.threads, subgroup)
        for rows, columns in [(regions.channels, regions.rows), *weighed]
    ]
