"""Small sums that the next reduction works out for itself, as in a squeeze-and-excite block."""

from typing import NamedTuple

from onnx2gpu.graph.dtypes import FLOAT32, is_computed_in_float32
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.fusion import INLINE
from onnx2gpu.planner.job import BetterApart, Context, Job
from onnx2gpu.planner.kernels import reduce
from onnx2gpu.planner.kernels.reduce_costs import thread_counts
from onnx2gpu.planner.kernels.rows import Rows
from onnx2gpu.planner.kernels.threads import TYPICAL_SUBGROUP
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.values import Value
from onnx2gpu_runtime.plan import Role

MAX_OWN_TERMS = 32
"""A thread of a full workgroup adds up this many in about the time that a dispatch costs."""
MAX_READER_TERMS = 1 << 18
"""More would need so many workgroups that repeating the sums in each would not pay."""
MAX_LEVELS = 8
"""Sums in one kernel; it bounds the time to plan and compile one."""


class Level(NamedTuple):
    """One of the sums, as `prologue.glsl` takes it."""

    rows: int
    columns: int
    lanes: int
    width: int

    def workers(self, threads: int) -> int:
        """Those with the fewest loads and shuffles for each thread."""

        def steps(exponent: int) -> int:
            rounds = ceil_div(self.rows, threads >> exponent)
            return rounds * (2 * ceil_div(self.columns, 1 << exponent) + exponent)

        return 1 << min(range(TYPICAL_SUBGROUP.bit_length()), key=steps)


def may_take(context: Context, x: Tensor) -> bool:
    """Whether `x` is a small sum that only a small reduction reads."""
    fusion, reader = context.fusion, x
    if not isinstance(x.size, int) or _shared_bytes(x) > reduce.PROLOGUE_BYTES:
        return False
    while reader is x or (isinstance(reader, INLINE) and reader not in fusion.stored):
        if len(fusion.users[reader]) != 1:
            return False
        (reader,) = fusion.users[reader]
    return (
        isinstance(reader, Reduce)
        and reader not in fusion.sealed
        and hint(reader.inputs[0].size) <= MAX_READER_TERMS
        and _is_small_sum(Job(context, x))
    )


def _is_small_sum(job: Job) -> bool:
    if not 1 + len(job.postponed) == len(job.anchors) <= MAX_LEVELS:
        return False
    x, node = job.result, job.anchors[-1]
    return (
        _is_fixed_sum(node)
        and (x.dtype, hint(x.size)) == (node.dtype, hint(node.size))
        and not reduce.revisits_rows(job, node)
        and node.inputs[0].size <= MAX_OWN_TERMS * thread_counts(job.capabilities)[-1]
    )


def _shared_bytes(x: Tensor) -> int:
    return hint(Storage(Role.SHARED, FLOAT32, x.shape).nbytes)


def _is_fixed_sum(x: Tensor) -> bool:
    is_sum = isinstance(x, Reduce) and x.combiner == "add" and isinstance(x.inputs[0].size, int)
    return is_sum and is_computed_in_float32(x.dtype)


def build(job: Job) -> None:
    context, capabilities = job.context, job.capabilities
    if (
        not capabilities.subgroup_size
        or len(job.anchors) != 1 + len(job.postponed)
        or job.anchors[-1].dtype.itemsize > FLOAT32.itemsize  # whose kernel has no shuffles
        or len(job.postponed) > MAX_LEVELS
        or sum(map(_shared_bytes, job.postponed)) > reduce.PROLOGUE_BYTES
    ):
        raise BetterApart
    try:
        levels = [_write_level(job, number) for number in range(len(job.postponed))]
        reader = Job(context, job.result)
        reader.source, reader.nodes = job.source, job.nodes
        reduce.build(reader, tuple(levels))
    finally:
        for x in job.postponed:
            context.storages.pop(x, None)
    job.storage = reader.storage


def _write_level(whole: Job, number: int) -> Level:
    job = Job(whole.context, whole.postponed[number])
    job.source, job.role = whole.source, Role.SHARED
    (node,) = job.anchors
    assert isinstance(node, Reduce)
    # Longer vectors along a row would meet in the banks of shared memory.
    rows = Rows(job, node, most_lanes=(8, 4))
    rows.write_load(f"terms{number}", node, {})
    sums: dict[Tensor, Value] = {node: rows.provided(node, "sums")}
    rows.write_store(f"keep{number}", sums, f"float sums[{rows.width}]")
    job.finish()
    return Level(int(rows.rows.count), int(rows.columns.count), rows.lanes, rows.width)
