"""Attention in one kernel, which never stores the scores."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels.operands import batch_position, write_loader, write_store
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import lowest
from onnx2gpu.graph.sizes import ceil_div, product, round_up
from onnx2gpu.planner.mma.engine import Slicing
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided


def write(spec: KernelSpec) -> Iterator[Code]:
    source = Source(spec.capabilities)
    scores, highest, _, result = spec.anchors
    assert isinstance(scores, MatMul)
    assert isinstance(result, MatMul)
    assert spec.choice
    problem, tile = spec.choice.problem, spec.tile
    engine, width = problem.engine, problem.width
    batch, (queries, keys) = scores.shape[:-2], scores.shape[-2:]
    blocks = round_up(ceil_div(keys, engine.depth), tile.key_warps)

    slices = ceil_div(int(scores.inputs[0].shape[-1]), engine.depth)
    rows = tile.fragments * tile.query_warps * engine.rows
    sources = {
        "q": (scores.inputs[0], Slicing(1, slices, engine.depth), rows),
        "k": (scores.inputs[1], Slicing(1, slices, engine.depth), engine.depth * tile.key_warps),
        "v": (result.inputs[1], Slicing(blocks, 1, engine.depth), engine.columns),
    }
    operands = {
        name: write_loader(spec, source, name, x, batch, engine, slicing, tile_rows)
        for name, (x, slicing, tile_rows) in sources.items()
    }

    lane = variable(LANE, engine.lanes)
    key = variable("vector", blocks * (engine.depth // engine.lanes)) * engine.lanes + lane
    position = (*batch_position(batch), variable("row", queries), key)
    evaluator = spec.evaluator({scores: Provided(scores.dtype, "products")})
    logit = evaluator.masked(highest.inputs[0], position, below(key, keys), lowest(scores.dtype))
    parameters = ["item", "row", "vector", f"float products[{engine.lanes}]"]
    Function(source, "logits", parameters, lane, engine.lanes).returns(logit)

    write_store(spec, source, result, engine.lanes, round_up(queries, rows), width)
    yield source.render(
        "attention",
        product(batch) * ceil_div(queries, rows),
        tile.query_warps * tile.key_warps * engine.warp,
        engine.warp,
        operations=scores.size * (scores.inputs[0].shape[-1] + result.shape[-1]) * 2,
        matrix_type=engine.matrix_type,
        engine=engine,
        tile=tile,
        operands=operands,
        queries=queries,
        blocks=blocks,
        slices=slices,
        width=width,
        row_stride=problem.row_stride,
    )
