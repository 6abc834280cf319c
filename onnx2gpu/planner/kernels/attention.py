"""Flash attention on matrix units."""

from collections.abc import Sequence

from onnx2gpu.graph.attention import Attention
from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.sizes import ceil_div, hint, product, round_up
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.attention import Problem, candidates
from onnx2gpu.planner.kernels import matmul
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.mma import flash
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.spec import KernelSpec

MAX_PART_WIDTH = 128
"""A subgroup keeps its queries and its results in registers. Wider heads are cut in two."""

place = matmul.place


def runs(node: Attention, options: Options, nodes: Sequence[str] = ()) -> bool:
    return fits(node.scores, node, node.rounds, options, nodes)


def fits(
    scores: MatMul, result: Tensor, rounds: bool, options: Options, nodes: Sequence[str] = ()
) -> bool:
    """Whether two products can be one kernel, which perhaps `rounds` its weights."""
    found = _offer(scores, result, rounds, options, nodes)
    if not found or scores.dtype != result.dtype:
        return False
    most = MAX_PART_WIDTH * (2 if found.limbs == 1 and found.transposes_values else 1)
    widths = scores.inputs[0].shape[-1], result.shape[-1]
    is_narrow = all(isinstance(width, int) and width <= most for width in widths)
    return is_narrow and bool(candidates(_problem(scores, result, rounds, found), options.target))


def with_own_packing(node: Attention, options: Options) -> Tensor:
    """It reads a query only once, and may read the values as they are."""
    (queries, keys, values, *rest), found = node.inputs, engine([node], (), options)
    if isinstance(queries, Packed):
        queries = queries.but(rereads=1)
    if isinstance(values, Packed) and found and found.transposes_values:
        values = values.but(axis=values.rank - 2)
    return node.with_inputs([queries, keys, values, *rest])


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> flash.Flash | None:
    (node,) = anchors
    assert isinstance(node, Attention)
    return _offer(node.scores, node, node.rounds, options, nodes)


def _offer(
    scores: MatMul, result: Tensor, rounds: bool, options: Options, nodes: Sequence[str]
) -> flash.Flash | None:
    """`nodes` are the others that decide the kernel's precision, once they are known."""
    in_half = options.in_half(scores.dtype, [scores.inputs[0].origin, result.origin, *nodes])
    return flash.offer(scores, in_half or rounds, options.capabilities)


def _problem(scores: MatMul, result: Tensor, rounds: bool, found: flash.Flash) -> Problem:
    sizes = product(result.shape[:-2]), *scores.shape[-2:]
    items, queries, keys = map(hint, sizes)
    depth, width = int(scores.inputs[0].shape[-1]), int(result.shape[-1])
    parts = ceil_div(max(depth, width), MAX_PART_WIDTH)
    depth = round_up(depth, parts * found.depth)
    width = round_up(ceil_div(width, parts), found.columns)
    is_causal = isinstance(result, Attention) and result.limit is not None
    return Problem(items, queries, keys, depth, width, parts, is_causal, found, rounds)


def rank(spec: KernelSpec) -> Ranked:
    (node,) = spec.anchors
    assert isinstance(node, Attention) and isinstance(spec.engine, flash.Flash)
    problem = _problem(node.scores, node, node.rounds, spec.engine)
    return Ranked(problem, candidates(problem, spec.options.target))
