"""The tiled matrix product, on cooperative matrices where it can be and on FMAs elsewhere."""

from typing import Any

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.sizes import Expr, Size, ceil_div, hint, product, require, round_up
from onnx2gpu.graph.tensor import Constant, Tensor
from onnx2gpu.planner.engines import Engine, engine_for
from onnx2gpu.planner.glsl.functions import is_gather
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.operands import Slicing, write_loader, write_store
from onnx2gpu.planner.kernels.tile_costs import Problem, Reading, candidates
from onnx2gpu.planner.kernels.tiles import Tile
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.values import loads
from onnx2gpu_runtime.plan import Role


def build(job: Job) -> None:
    (node,) = job.anchors
    assert isinstance(node, MatMul)
    batch, (rows, columns) = node.shape[:-2], node.shape[-2:]
    problem = problem_of(job, node)
    # A tile that just fills the device today may need a second wave for tomorrow's rows.
    is_by_fixed_matrix = isinstance(columns, int) and isinstance(node.inputs[0].shape[-1], int)
    scales = rows.scope.scales if isinstance(rows, Expr) and is_by_fixed_matrix else (1.0,)
    likely_rows = tuple(max(round(hint(rows) * scale), 1) for scale in scales)
    tile = job.choose(problem, candidates(problem, likely_rows, job.capabilities))
    parameters = write_tile(job, node, tile)
    tiled = round_up(rows, tile.rows), round_up(columns, tile.columns)
    parameters["scatters"] = write_store(job, node, tile.engine.lanes, *tiled)

    tiles = product(batch) * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    bindings = {}
    if tile.splits > 1:
        partials = Storage(Role.SCRATCH, FLOAT32, (tiles, tile.splits, tile.rows, tile.columns))
        bindings = job.hand_over(partials, tiles)
    job.emit(
        "matmul", tiles * tile.splits, operations=operations(node), hand_over=bindings, **parameters
    )


def problem_of(job: Job, node: MatMul) -> Problem:
    engine = engine_for(node, job.context.options, job.nodes)
    a, b = node.inputs
    return Problem(
        hint(product(node.shape[:-2])),
        hint(node.shape[-2]),
        hint(node.shape[-1]),
        hint(a.shape[-1]),
        engine,
        job.can_hand_over,
        (_reading(job, a, engine), _reading(job, b, engine)),
        node.period,
    )


def write_tile(job: Job, node: MatMul, tile: Tile) -> dict[str, Any]:
    """Write the loaders that `tile.glsl` calls, and return its parameters."""
    engine, steps = tile.engine, ceil_div(node.inputs[0].shape[-1], tile.depth)
    require(steps >= tile.splits)
    if engine.matrix_type:
        slicing = Slicing(steps * tile.teams[2], tile.fragments[2], engine.depth)
    else:
        slicing = Slicing(steps, 1, tile.depth)
    return {
        "threads": tile.threads,
        "subgroup": engine.team if engine.matrix_type else None,
        "matrix_type": engine.matrix_type,
        "engine": engine,
        "tile": tile,
        "rows": node.shape[-2],
        "columns": node.shape[-1],
        "steps": steps,
        "refetches": not isinstance(steps, int) or steps > tile.splits,
        "operands": {
            name: write_loader(job, name, x, node.shape[:-2], engine, slicing, rows)
            for name, x, rows in zip("ab", node.inputs, (tile.rows, tile.columns), strict=True)
        },
        "type": job.source.type(node.dtype),
    }


def operations(node: MatMul) -> Size:
    return node.size * node.inputs[0].shape[-1] * 2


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
