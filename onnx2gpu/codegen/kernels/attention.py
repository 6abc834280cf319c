"""Attention in one kernel, which never stores the scores."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels.operands import batch_position, write_loader, write_store
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.attention import Attention, Scores
from onnx2gpu.graph.movement import Position, move_axis
from onnx2gpu.graph.sizes import ceil_div, product, round_up, same
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.attention import lags, shared_layout
from onnx2gpu.planner.mma.engine import Slicing
from onnx2gpu.planner.positions import LANE, below, broadcast_source, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided


def write(spec: KernelSpec) -> Iterator[Code]:
    source, (result,) = Source(spec.capabilities), spec.anchors
    assert spec.choice and isinstance(result, Attention)
    (q, k, v, logits, *_), scores = result.inputs, scores_of(spec)
    problem, tile = spec.choice.problem, spec.tile
    engine, depth, width, parts = problem.engine, problem.depth, problem.width, problem.parts
    batch, (queries, keys) = logits.shape[:-2], logits.shape[-2:]
    rows = tile.fragments * tile.query_warps * engine.rows
    step_keys = tile.key_warps * engine.depth

    steps = ceil_div(keys, step_keys)
    sources = {
        "q": (q, Slicing(parts, 1, depth // parts), rows),
        "k": (k, Slicing(1, 1, depth), step_keys),
        "v": (move_axis(v, -1, -2), Slicing(parts, 1, width), step_keys)
        if engine.transposes_values
        else (v, Slicing(steps, 1, step_keys), width),
    }
    operands = {
        name: write_loader(spec, source, name, x, batch, engine, slicing, tile_rows)
        for name, (x, slicing, tile_rows) in sources.items()
    }

    # The template hides the keys past the end or the limit.
    lane = variable(LANE, engine.lanes)
    key = variable("vector", steps * (step_keys // engine.lanes)) * engine.lanes + lane
    position = (*batch_position(batch), variable("row", queries), key)
    evaluator = spec.evaluator({scores: Provided(scores.dtype, "products")})
    unlimited = logits if result.limit is None else logits.inputs[1]
    logit = evaluator.value(unlimited, position, below(key, keys))
    parameters = ["item", "row", "vector", f"float products[{engine.lanes}]"]
    Function(source, "logits", parameters, lane, engine.lanes, prefetches=True).returns(logit)

    has_limit = write_limit(spec, source, ["item", "row"], position[:-1])
    write_store(spec, source, result, engine.lanes, round_up(queries, rows), parts * width)
    yield source.render(
        "attention",
        product(batch) * ceil_div(queries, rows) * parts,
        tile.query_warps * tile.key_warps * engine.warp,
        engine.warp,
        operations=scores.size * (q.shape[-1] + result.shape[-1]) * 2,
        matrix_type=engine.matrix_type,
        engine=engine,
        tile=tile,
        lags=lags(problem, tile),
        parts=parts,
        shared=shared_layout(problem, tile),
        operands=operands,
        items=product(batch),
        queries=queries,
        keys=keys,
        depth=depth,
        width=width,
        has_limit=has_limit,
        has_edge=has_limit or not same(keys % step_keys, 0),
        zero_if_blind=result.zero_if_blind,
        rounding=[source.number(x, result.dtype) for x in result.rounding or ()],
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
