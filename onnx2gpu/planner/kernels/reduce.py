"""Reductions, several in turn over the same rows for softmax and the normalisations.

A row is what one result combines, and its elements are the columns. Vectors run along
whichever of the two is contiguous in memory.
"""

from onnx2gpu.graph.dtypes import FLOAT32, INT32
from onnx2gpu.graph.reduction import Reduce, identity
from onnx2gpu.graph.sizes import Size, ceil_div, hint, same_shape
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.glsl import scalar_text
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.reduce_costs import BATCH, Problem, Sharing, candidates
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.positions import LANE, Sweep, position_of, sweep, variable
from onnx2gpu.planner.values import Provided, Value
from onnx2gpu_runtime.plan import Role


def build(job: Job) -> None:
    stages = [x for x in job.anchors if isinstance(x, Reduce)]
    first = stages[0]
    shape = first.inputs[0].shape
    axis = job.context.contiguous_axis(first.inputs[0])
    along_row = axis in first.axes
    narrow = all(x.dtype.itemsize <= 4 for x in stages)
    reads_narrow = any(x.dtype.itemsize < 4 for x in job.operands) or job.in_half(first.dtype)
    lanes = 8 if narrow and reads_narrow else 4
    lane = variable(LANE, lanes)

    def sweep_of(name: str, axes: list[int]) -> Sweep:
        if axis not in axes:
            return sweep(name, shape, axes, 0, 1, 1)
        pad = lanes if hint(shape[axis]) > lanes // 2 else 1
        return sweep(name, shape, sorted(axes, key=lambda a: a == axis), lane, lanes, pad)

    rows = sweep_of("row", [a for a in range(len(shape)) if a not in first.axes])
    columns = sweep_of("column", list(first.axes))
    position, guard = position_of(rows, columns), rows.guard + columns.guard

    provided: dict[Tensor, Value] = {}
    for number, stage in enumerate(stages):
        fill = identity(stage.combiner, stage.dtype)
        value = job.evaluator(provided).masked(stage.inputs[0], position, guard, fill)
        Function(job.source, f"load{number}", ["row", "column"], lane, lanes).returns(value)
        provided[stage] = Provided(stage.dtype, f"reduced{number}", varies=not along_row)

    chain = job.context.fusion.chains.get(job.result, ())
    stores_rows = same_shape((chain[0].inputs[0] if chain else job.result).shape, shape)
    if stores_rows:
        function = Function(job.source, "store", ["row", "column"], lane, lanes)
        job.write_epilogue(function, provided, position, job.reads_half, overhang=guard)
    else:
        function = Function(job.source, "store", ["row"], *((0, 1) if along_row else (lane, lanes)))
        collapsed = Sweep(1, dict.fromkeys(first.axes, 0), ())
        job.write_epilogue(function, provided, position_of(rows, collapsed), False, (), rows.guard)

    subgroup = job.capabilities.subgroup_size if narrow else None
    can_split = len(stages) == 1 and not stores_rows and job.can_hand_over
    problem = Problem(
        hint(rows.count), hint(columns.count), lanes, along_row, len(stages), stores_rows, can_split
    )
    sharing = job.choose(problem, candidates(problem, subgroup, job.capabilities))
    width = 1 if along_row else lanes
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
        along_row=along_row,
        lanes=lanes,
        width=width,
        batch=1 if job.capabilities.software else batch,
        software=job.capabilities.software,
        stores_rows=stores_rows,
        stages=[_stage(job, stage) for stage in stages],
        hand_over=bindings,
    )


def _stage(job: Job, stage: Reduce) -> dict[str, str]:
    return {
        "type": job.source.type(stage.dtype),
        "identity": scalar_text.literal(identity(stage.combiner, stage.dtype), stage.dtype),
        "combine": scalar_text.call(stage.combiner, stage.dtype, stage.dtype, ["a", "b"]),
    }


def _partials(stage: Reduce, row_groups: Size, sharing: Sharing, width: int) -> Storage:
    dtype = stage.dtype if stage.dtype.itemsize >= FLOAT32.itemsize else INT32
    return Storage(Role.SCRATCH, dtype, (row_groups, sharing.splits, sharing.rows, width))
