"""The tiled matrix product, on cooperative matrices where it can be and on FMAs elsewhere."""

import math

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, is_float
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product, require, round_up
from onnx2gpu.graph.tensor import Constant, Tensor
from onnx2gpu.planner.functions import Function, is_gather
from onnx2gpu.planner.kernel import Job
from onnx2gpu.planner.kernels.engines import FMA, Engine, matrix_engine
from onnx2gpu.planner.kernels.tile_costs import Problem, Reading, candidates
from onnx2gpu.planner.kernels.tiles import Tile
from onnx2gpu.planner.packing import Storage, sliced_weight_storage
from onnx2gpu.planner.positions import (
    LANE,
    below,
    broadcast_source,
    probe,
    start_of_vector,
    variable,
    varies,
)
from onnx2gpu.planner.values import Load, Provided, loads
from onnx2gpu_runtime.plan import Role

MIN_PRODUCTS_IN_PARTS = 1 << 24
"""Smaller float32 products take no longer on FMAs, which are more exact."""
TYPICAL_OPEN_SIZE = 4096


def build(job: Job) -> None:
    (node,) = job.anchors
    assert isinstance(node, MatMul)
    *batch, rows, columns = node.shape
    depth = node.inputs[0].shape[-1]
    engine = _engine(job, node)
    problem = Problem(
        hint(product(batch)),
        hint(rows),
        hint(columns),
        hint(depth),
        engine,
        job.can_hand_over,
        len(job.operands),
        (_reading(job, node.inputs[0], engine), _reading(job, node.inputs[1], engine)),
    )
    tile = job.choose(problem, candidates(problem, job.capabilities))
    lanes = engine.lanes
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
        refetches=not isinstance(steps, int) or steps > tile.splits,
        operands=operands,
        type=type_name,
        hand_over=bindings,
        unroll=not job.capabilities.software,
    )


def _engine(job: Job, node: MatMul) -> Engine:
    matrix, subgroup = job.capabilities.matrix, job.capabilities.subgroup_size
    half = job.in_half(node.dtype)
    # Every plan must decide alike, or a session would hold its weights in both layouts.
    sizes = (*node.shape, node.inputs[0].shape[-1])
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    is_open = not all(isinstance(size, int) for size in sizes)
    is_large = fixed * (TYPICAL_OPEN_SIZE if is_open else 1) >= MIN_PRODUCTS_IN_PARTS
    if matrix and subgroup and is_float(node.dtype) and (half or (matrix.bfloat16 and is_large)):
        return matrix_engine(matrix, subgroup, half)
    return FMA


def _reading(job: Job, x: Tensor, engine: Engine) -> Reading:
    position, lane = probe(x.shape, -1, engine.lanes)
    read = list(loads(job.evaluator().value(x, position)))
    is_weight = isinstance(x, Packed) and isinstance(x.inputs[0], Constant)
    return Reading(
        loads=sum(engine.lanes if is_gather(load, lane, engine.lanes) else 1 for load in read),
        itemsize=max((load.storage.dtype.itemsize for load in read), default=0),
        is_weight=is_weight,
        is_window=not isinstance(x, Packed) and any(load.guard for load in read),
    )


def _write_loader(
    job: Job, name: str, x: Tensor, item: Position, tile: Tile, steps: Size
) -> dict[str, int]:
    """Write the function that reads a vector along K, and say how the template should use it."""
    lanes = tile.engine.lanes
    lane = variable(LANE, lanes)
    engine, (rows, depth) = tile.engine, x.shape[-2:]
    slice_depth = engine.depth if engine.matrix_type else tile.depth
    number, row = variable("slice", steps * (tile.depth // slice_depth)), variable("row", rows)
    offset = variable("vector", slice_depth // lanes) * lanes + lane
    parameters = ["item", "row", "slice", "vector", "part"]
    function = Function(job.source, f"load_{name}", parameters, lane, lanes, prefetches=True)

    if (
        engine.dtype is not None
        and isinstance(x, Packed)
        and isinstance(weights := x.inputs[0], Constant)
    ):
        storage = sliced_weight_storage(weights, engine.dtype, slice_depth, engine.parts, x.origin)
        address = storage.address((*item, number, variable("part", engine.parts), row, offset))
        function.returns_halves(Load(x.dtype, storage, address, below(number * slice_depth, depth)))
        return {"moves_halves": True, "parts": engine.parts, "may_overflow": False}

    k = number * slice_depth + offset
    value = job.evaluator().masked(x, (*item, row, k), below(k, depth), 0)
    in_half = engine.dtype == FLOAT16
    moves_halves = in_half and function.moves_halves(value)
    if moves_halves:
        function.returns_halves(value)
    else:
        function.returns(value)
    is_half = moves_halves or (isinstance(value, Load) and value.storage.dtype == FLOAT16)
    if may_overflow := in_half and not is_half:
        job.source.enable_reports()
    addresses = (load.address for load in loads(value))
    return {
        "moves_halves": moves_halves,
        "parts": 1,
        "may_overflow": may_overflow,
        "scattered": any(varies(a) and start_of_vector(a, lane) is None for a in addresses),
    }
