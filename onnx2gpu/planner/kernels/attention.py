"""Attention in one kernel, which never stores the scores."""

import itertools
from typing import NamedTuple

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import lowest
from onnx2gpu.graph.sizes import ceil_div, hint, product, round_up
from onnx2gpu.planner.engines import Engine, engine_for
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.operands import Slicing, batch_position, write_loader, write_store
from onnx2gpu.planner.packing import VECTOR_BYTES
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.values import Provided
from onnx2gpu_runtime.capabilities import Capabilities

BUSY_TEAMS = 8
"""For each multiprocessor."""
MAX_HELD_ELEMENTS = 2 * 16 * 64
"""Of a team's results, in registers."""


class Sharing(NamedTuple):
    fragments: int
    """Of queries, for each team."""
    teams: int
    """With different queries."""
    layers: int
    """Teams that share the keys."""


class Problem(NamedTuple):
    items: int
    queries: int
    blocks: int
    """Of keys: each is a slice of the second product."""
    width: int
    """Of the values, in whole fragments."""
    engine: Engine


def build(job: Job) -> None:
    scores, highest, _, result = job.anchors
    assert isinstance(scores, MatMul)
    assert isinstance(result, MatMul)
    engine = engine_for(
        scores, job.context.options, [scores.origin, result.origin], in_attention=True
    )
    batch, (queries, keys) = scores.shape[:-2], scores.shape[-2:]
    blocks = ceil_div(keys, engine.depth)
    width = round_up(int(result.shape[-1]), engine.columns)
    problem = Problem(hint(product(batch)), hint(queries), hint(blocks), width, engine)
    sharing = job.choose(problem, _candidates(problem, job.capabilities))
    blocks = round_up(blocks, sharing.layers)

    slices = ceil_div(int(scores.inputs[0].shape[-1]), engine.depth)
    rows = sharing.fragments * sharing.teams * engine.rows
    sources = {
        "q": (scores.inputs[0], Slicing(1, slices, engine.depth), rows),
        "k": (scores.inputs[1], Slicing(1, slices, engine.depth), engine.depth * sharing.layers),
        "v": (result.inputs[1], Slicing(blocks, 1, engine.depth), engine.columns),
    }
    operands = {
        name: write_loader(job, name, x, batch, engine, slicing, tile_rows)
        for name, (x, slicing, tile_rows) in sources.items()
    }

    lane = variable(LANE, engine.lanes)
    key = variable("vector", blocks * (engine.depth // engine.lanes)) * engine.lanes + lane
    position = (*batch_position(batch), variable("row", queries), key)
    evaluator = job.evaluator({scores: Provided(scores.dtype, "products")})
    logit = evaluator.masked(highest.inputs[0], position, below(key, keys), lowest(scores.dtype))
    parameters = ["item", "row", "vector", f"float products[{engine.lanes}]"]
    Function(job.source, "logits", parameters, lane, engine.lanes).returns(logit)

    write_store(job, result, engine.lanes, round_up(queries, rows), width)
    job.emit(
        "attention",
        product(batch) * ceil_div(queries, rows),
        sharing.teams * sharing.layers * engine.team,
        engine.team,
        operations=scores.size * (scores.inputs[0].shape[-1] + result.shape[-1]) * 2,
        matrix_type=engine.matrix_type,
        engine=engine,
        sharing=sharing,
        operands=operands,
        queries=queries,
        blocks=blocks,
        slices=slices,
        width=width,
        row_stride=_row_stride(problem),
    )


def _row_stride(problem: Problem) -> int:
    """In vectors of shared memory, which holds scores first and results last."""
    return max(problem.width, problem.engine.depth) // 4 | 1


def _candidates(problem: Problem, capabilities: Capabilities) -> list[Sharing]:
    engine = problem.engine

    def fits(sharing: Sharing) -> bool:
        teams = sharing.teams * sharing.layers
        rows = sharing.fragments * engine.rows
        shared_bytes = teams * rows * (_row_stride(problem) + 1) * VECTOR_BYTES
        held = rows * problem.width * engine.parts
        return (
            teams * engine.team <= min(capabilities.max_threads, 256)
            and shared_bytes <= capabilities.shared_bytes
            and (
                sharing.fragments == 1 or (held <= MAX_HELD_ELEMENTS and not capabilities.software)
            )
        )

    def cost(sharing: Sharing) -> float:
        """In blocks that a multiprocessor gets through when it is busy."""
        fragments, teams, layers = sharing
        groups = problem.items * ceil_div(problem.queries, fragments * teams * engine.rows)
        resident = ceil_div(groups, capabilities.multiprocessors) * teams * layers
        each = ceil_div(problem.blocks, layers) * (1 + fragments + 0.5 / teams) + 2 * fragments
        return each * (max(resident, BUSY_TEAMS) + 0.1 * resident)

    options = itertools.starmap(Sharing, itertools.product((1, 2), (1, 2, 4), (1, 2, 4, 8)))
    return sorted(filter(fits, options), key=cost)
