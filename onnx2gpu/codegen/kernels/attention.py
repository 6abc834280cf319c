"""Attention in one kernel, which never stores the scores."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels.operands import batch_position, write_loader, write_store
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.attention import Attention, Scores
from onnx2gpu.graph.dtypes import lowest
from onnx2gpu.graph.movement import Position
from onnx2gpu.graph.sizes import ceil_div, product, round_up
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.mma.engine import Slicing
from onnx2gpu.planner.positions import LANE, below, broadcast_source, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided


def write(spec: KernelSpec) -> Iterator[Code]:
    source, (result,) = Source(spec.capabilities), spec.anchors
    (q, k, v, logits, *_), scores = result.inputs, scores_of(spec)
    assert spec.choice
    problem, tile = spec.choice.problem, spec.tile
    engine, width = problem.engine, problem.width
    batch, (queries, keys) = logits.shape[:-2], logits.shape[-2:]
    blocks = round_up(ceil_div(keys, engine.depth), tile.key_warps)

    slices = ceil_div(int(q.shape[-1]), engine.depth)
    rows = tile.fragments * tile.query_warps * engine.rows
    sources = {
        "q": (q, Slicing(1, slices, engine.depth), rows),
        "k": (k, Slicing(1, slices, engine.depth), engine.depth * tile.key_warps),
        "v": (v, Slicing(blocks, 1, engine.depth), engine.columns),
    }
    operands = {
        name: write_loader(spec, source, name, x, batch, engine, slicing, tile_rows)
        for name, (x, slicing, tile_rows) in sources.items()
    }

    lane = variable(LANE, engine.lanes)
    key = variable("vector", blocks * (engine.depth // engine.lanes)) * engine.lanes + lane
    position = (*batch_position(batch), variable("row", queries), key)
    evaluator = spec.evaluator({scores: Provided(scores.dtype, "products")})
    logit = evaluator.masked(logits, position, below(key, keys), lowest(scores.dtype))
    parameters = ["item", "row", "vector", f"float products[{engine.lanes}]"]
    Function(source, "logits", parameters, lane, engine.lanes).returns(logit)

    has_limit = write_limit(spec, source, ["item", "row"], position[:-1])
    write_store(spec, source, result, engine.lanes, round_up(queries, rows), width)
    yield source.render(
        "attention",
        product(batch) * ceil_div(queries, rows),
        tile.query_warps * tile.key_warps * engine.warp,
        engine.warp,
        operations=scores.size * (q.shape[-1] + result.shape[-1]) * 2,
        matrix_type=engine.matrix_type,
        engine=engine,
        tile=tile,
        operands=operands,
        items=product(batch),
        queries=queries,
        blocks=blocks,
        slices=slices,
        width=width,
        has_limit=has_limit,
        zero_if_blind=isinstance(result, Attention) and result.zero_if_blind,
        row_stride=problem.row_stride,
    )


def scores_of(spec: KernelSpec) -> Tensor:
    return next(x for x in spec.body if isinstance(x, Scores))


def write_limit(spec: KernelSpec, source: Source, parameters: list[str], query: Position) -> bool:
    """Write `limit`, the first key that a query need not read, if the attention has one."""
    (node,) = spec.anchors
    _, _, _, logits, *limits = node.inputs
    for limit in limits:
        position = broadcast_source((*query, 0), logits.shape, limit.shape)
        value = spec.evaluator().value(limit, position)
        Function(source, "limit", parameters, 0, 1).returns(value)
    return bool(limits)
