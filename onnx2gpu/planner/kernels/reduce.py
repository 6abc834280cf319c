"""Reductions, several in turn over the same rows for softmax and the normalisations."""

from collections.abc import Hashable
from dataclasses import replace

from onnx2gpu.graph.dtypes import FLOAT32, INT32
from onnx2gpu.graph.reduction import Reduce, identity
from onnx2gpu.graph.sizes import Size, ceil_div, hint, same_shape
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.glsl import scalar_text
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.reduce_costs import BATCH, Problem, Sharing, candidates
from onnx2gpu.planner.kernels.rows import Rows
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.values import Value
from onnx2gpu_runtime.plan import Role

PROLOGUE_BYTES = 8192
"""Of shared memory."""


def build(job: Job, prologue: tuple[Hashable, ...] = ()) -> None:
    stages = [x for x in job.anchors if isinstance(x, Reduce)]
    first = stages[0]
    narrow = all(x.dtype.itemsize <= 4 for x in stages)
    layout = Rows(job, first, (8, 8) if narrow else (4, 4))
    rows, columns, lanes, width = layout.rows, layout.columns, layout.lanes, layout.width

    provided: dict[Tensor, Value] = {}
    for number, stage in enumerate(stages):
        layout.write_load(f"load{number}", stage, provided)
        provided[stage] = layout.provided(stage, f"reduced{number}")

    if stores_rows := revisits_rows(job, first):
        function = layout.function("store")
        job.write_epilogue(function, provided, layout.position, job.reads_half, (), layout.guard)
    else:
        layout.write_store("store", provided)

    subgroup = job.capabilities.subgroup_size if narrow else None
    can_split = len(stages) == 1 and not stores_rows and job.can_hand_over and not prologue
    counts = hint(rows.count), hint(columns.count)
    problem = Problem(*counts, lanes, layout.along_row, len(stages), stores_rows, can_split)
    sharing = _sharing(job, problem, subgroup, prologue)
    row_groups = ceil_div(rows.count, sharing.rows)
    bindings = {}
    if sharing.splits > 1:
        bindings = job.hand_over(_partials(first, row_groups, sharing, width), row_groups)
    threads = sharing.rows * sharing.workers
    batch = min(BATCH, ceil_div(hint(columns.count), sharing.workers * sharing.splits))
    job.emit(
        "reduce",
        row_groups * sharing.splits,
        threads,
        subgroup if subgroup and threads % subgroup == 0 else None,
        rows=rows.count,
        columns=columns.count,
        sharing=sharing,
        along_row=layout.along_row,
        lanes=lanes,
        width=width,
        batch=1 if job.capabilities.software else batch,
        software=job.capabilities.software,
        stores_rows=stores_rows,
        stages=[_stage(job, stage) for stage in stages],
        hand_over=bindings,
        prologue=prologue,
    )


def revisits_rows(job: Job, reduction: Tensor) -> bool:
    """Whether the epilogue goes through every column of a row."""
    chain = job.context.fusion.chains.get(job.result, ())
    before_views = chain[0].inputs[0] if chain else job.result
    return same_shape(before_views.shape, reduction.inputs[0].shape)


def _sharing(job: Job, problem: Problem, subgroup: int | None, prologue: Hashable) -> Sharing:
    if not prologue:
        return job.choose(problem, candidates(problem, subgroup, job.capabilities))
    rest = replace(job.capabilities, shared_bytes=job.capabilities.shared_bytes - PROLOGUE_BYTES)
    options = candidates(problem, subgroup, rest)
    return job.choose((problem, prologue), sorted(options, key=lambda x: -x.rows * x.workers))


def _stage(job: Job, stage: Reduce) -> dict[str, str]:
    return {
        "type": job.source.type(stage.dtype),
        "identity": scalar_text.literal(identity(stage.combiner, stage.dtype), stage.dtype),
        "combine": scalar_text.call(stage.combiner, stage.dtype, stage.dtype, ["a", "b"]),
    }


def _partials(stage: Reduce, row_groups: Size, sharing: Sharing, width: int) -> Storage:
    dtype = stage.dtype if stage.dtype.itemsize >= FLOAT32.itemsize else INT32
    return Storage(Role.SCRATCH, dtype, (row_groups, sharing.splits, sharing.rows, width))
