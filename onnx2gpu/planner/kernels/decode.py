"""Flash decoding: attention for one query."""

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import is_computed_in_float32
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.sizes import Shape, ceil_div, hint, is_live, product
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.decode import LANES, MAX_HEADS, MAX_OWN_VECTORS, Problem, candidates
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import broadcast_source, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import depends_on

MAX_WIDTH = 512
"""Of a head. Each subgroup's results pass through shared memory."""


def fits(scores: MatMul, result: MatMul, options: Options) -> bool:
    subgroup = options.capabilities.subgroup_size or 0
    widest = min(MAX_WIDTH, MAX_OWN_VECTORS * subgroup * LANES)
    widths = scores.inputs[0].shape[-1], result.shape[-1]
    is_narrow = all(isinstance(width, int) and width <= widest for width in widths)
    return is_narrow and all(is_computed_in_float32(x.dtype) for x in (scores, result))


def rank(spec: KernelSpec) -> Ranked:
    (node,) = spec.anchors
    queries, keys, *_ = node.inputs
    width, count = max(int(queries.shape[-1]), int(node.shape[-1])), keys.shape[-2]
    problem = Problem(
        hint(product(node.shape[:-2])),
        _sharing_heads(spec, node),
        None if is_live(count) else hint(count),
        ceil_div(width, LANES),
        spec.can_split,
    )
    return Ranked(problem, candidates(problem, spec.options.target))


def head_position(batch: Shape, heads: int) -> Position:
    """Of any `head` of any `item`, which is so many neighbouring heads."""
    if not batch:
        return ()
    items = (*batch[:-1], batch[-1] // heads)
    *outer, group = unflatten_position(variable("item", product(items)), items)
    return *outer, group * heads + variable("head", heads)


def _sharing_heads(spec: KernelSpec, node: Tensor) -> int:
    """How many neighbouring heads read the same keys and values, however they were repeated."""
    batch = node.shape[:-2]
    count = batch[-1] if batch and isinstance(batch[-1], int) else 1

    def differs(x: Tensor, heads: int) -> bool:
        item = broadcast_source(head_position(batch, heads), batch, x.shape[:-2])
        position = (*item, *map(variable, ("row", "column"), x.shape[-2:]))
        return depends_on(spec.evaluator().value(x, position), "head")

    divisors = (heads for heads in range(MAX_HEADS, 1, -1) if count % heads == 0)
    return next((n for n in divisors if not any(differs(x, n) for x in node.inputs[1:3])), 1)
