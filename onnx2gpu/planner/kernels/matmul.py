"""The tiled matrix product, on cooperative matrices where it can be and on FMAs elsewhere."""

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, is_float
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product, require, round_up
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.functions import Function
from onnx2gpu.planner.kernel import Job
from onnx2gpu.planner.kernels.tiles import Engine, Problem, Tile, candidates
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.positions import (
    LANE,
    below,
    broadcast_source,
    variable,
    start_of_vector,
    varies,
)
from onnx2gpu.planner.values import Load, Provided, loads
from onnx2gpu_runtime.plan import Role


def build(job: Job) -> None:
    (node,) = job.anchors
    assert isinstance(node, MatMul)
    *batch, rows, columns = node.shape
    depth = node.inputs[0].shape[-1]
    problem = Problem(
        *(hint(size) for size in (product(batch), rows, columns, depth)),
        engine=_engine(job, node),
        can_split=job.can_hand_over,
    )
    operand_types = [x.dtype.name for x in job.operands]
    tile = job.choose((problem, operand_types), candidates(problem, job.capabilities))
    engine, lanes = tile.engine, tile.engine.lanes
    lane = variable(LANE, lanes)
    item = unflatten_position(variable("item", product(batch)), batch)
    steps = ceil_div(depth, tile.depth)
    require(steps >= tile.splits)
    operands = {
        name: _write_loader(
            job, name, x, broadcast_source(item, tuple(batch), x.shape[:-2]), tile, steps
        )
        for name, x in zip("ab", node.inputs, strict=True)
    }

    type_name = job.source.type(node.dtype)
    row = variable("row", round_up(rows, tile.rows))
    vector = variable("vector", round_up(columns, tile.columns) // lanes)
    column = vector * lanes + lane
    parameters = ["item", "row", "vector", f"{type_name} totals[{lanes}]"]
    job.write_epilogue(
        Function(job.source, "store", parameters, lane, lanes, prefetches=True),
        {node: Provided(node.dtype, "totals")},
        (*item, row, column),
        half=True,
        guard=below(row, rows) + below(vector * lanes, columns),
        overhang=below(column, columns),
    )

    tiles = product(batch) * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    bindings = {}
    if tile.splits > 1:
        partials = Storage(Role.SCRATCH, FLOAT32, (tiles, tile.splits, tile.rows, tile.columns))
        bindings = job.hand_over(partials, tiles)
    job.emit(
        "matmul",
        tiles * tile.splits,
        tile.threads,
        engine.team if engine.matrix_type else None,
        operations=node.size * depth * 2,
        matrix_type=engine.matrix_type,
        engine=engine,
        tile=tile,
        rows=rows,
        columns=columns,
        steps=steps,
        refetches=not isinstance(steps, int) or steps > tile.splits * tile.prefetch,
        operands=operands,
        type=type_name,
        hand_over=bindings,
        unroll=not job.capabilities.software,
    )


def _engine(job: Job, node: MatMul) -> Engine:
    matrix, subgroup = job.capabilities.matrix, job.capabilities.subgroup_size
    if matrix and subgroup and is_float(node.dtype):
        shape = matrix.rows, matrix.columns, matrix.depth
        if job.in_half(node.dtype):
            return Engine(*shape, subgroup, "float16_t")
        if matrix.bfloat16:
            return Engine(*shape, subgroup, "bfloat16_t", parts=2)
    return Engine.FMA


def _write_loader(
    job: Job, name: str, x: Tensor, item: Position, tile: Tile, steps: Size
) -> dict[str, bool]:
    """Write the function that reads a vector along K, and say how the template should use it."""
    lanes = tile.engine.lanes
    lane = variable(LANE, lanes)
    rows, depth = x.shape[-2:]
    k = (
        variable("step", steps) * tile.depth
        + variable("vector", tile.depth // lanes) * lanes
        + lane
    )
    position = (*item, variable("row", rows), k)
    value = job.evaluator().masked(x, position, below(k, depth), 0)

    parameters = ["item", "row", "step", "vector"]
    function = Function(job.source, f"load_{name}", parameters, lane, lanes, prefetches=True)
    in_half = tile.engine.matrix_type == "float16_t"
    moves_halves = in_half and function.moves_halves(value)
    if moves_halves:
        function.returns_halves(value)
    else:
        function.returns(value)
    is_half = moves_halves or (isinstance(value, Load) and value.storage.dtype == FLOAT16)
    if may_overflow := in_half and not is_half:
        job.source.enable_reports()
    scattered = (
        varies(x.address) and start_of_vector(x.address, lane) is None for x in loads(value)
    )
    return {"may_overflow": may_overflow, "rows_first": any(scattered)}
