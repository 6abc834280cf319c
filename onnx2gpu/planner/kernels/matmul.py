"""The tiled matrix product, on cooperative matrices where it can be and on FMAs elsewhere."""

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.sizes import Expr, ceil_div, hint, product, require, round_up
from onnx2gpu.graph.tensor import Constant, Tensor
from onnx2gpu.planner.engines import Engine, engine_for
from onnx2gpu.planner.glsl.functions import is_gather
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.operands import write_loader, write_store
from onnx2gpu.planner.kernels.tile_costs import Problem, Reading, candidates
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.positions import (
    probe,
)
from onnx2gpu.planner.values import loads
from onnx2gpu_runtime.plan import Role


def build(job: Job) -> None:
    (node,) = job.anchors
    assert isinstance(node, MatMul)
    batch, (rows, columns) = node.shape[:-2], node.shape[-2:]
    depth = node.inputs[0].shape[-1]
    engine = engine_for(node, job.context.options, job.nodes)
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
    # A tile that just fills the device today may need a second wave for tomorrow's rows.
    is_by_fixed_matrix = isinstance(columns, int) and isinstance(depth, int)
    scales = rows.scope.scales if isinstance(rows, Expr) and is_by_fixed_matrix else (1.0,)
    likely_rows = tuple(max(round(hint(rows) * scale), 1) for scale in scales)
    tile = job.choose(problem, candidates(problem, likely_rows, job.capabilities))
    steps = ceil_div(depth, tile.depth)
    require(steps >= tile.splits)
    slice_depth = engine.depth if engine.matrix_type else tile.depth
    slices = steps * (tile.depth // slice_depth)
    operands = {
        name: write_loader(job, name, x, batch, engine, slices, slice_depth)
        for name, x in zip("ab", node.inputs, strict=True)
    }
    write_store(job, node, engine.lanes, round_up(rows, tile.rows), round_up(columns, tile.columns))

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
        type=job.source.type(node.dtype),
        hand_over=bindings,
        unroll=not job.capabilities.software,
    )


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
