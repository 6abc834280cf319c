"""Recognises attention, however it was spelled."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx2gpu.graph.attention import Attention, Scores
from onnx2gpu.graph.codes import CodeProduct, Rounding, unrounded
from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.dtypes import FLOAT32, INT32, is_float
from onnx2gpu.graph.movement import Iota
from onnx2gpu.graph.reduction import Softmax
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.sizes import same, same_shape
from onnx2gpu.graph.speculation import FINITE, may_assume
from onnx2gpu.graph.tensor import Constant, Elementwise, Tensor, ancestry, apply

MAX_LOGIT_NODES = 32
"""Between the scores and the softmax."""


class Match(NamedTuple):
    scores: Tensor
    """Like the result, a `MatMul` or a `CodeProduct`."""
    logits: Tensor
    inside: list[Tensor]
    """All from the scores up to the result, but without that."""
    hides_nan: bool
    products: tuple[MatMul, MatMul]
    """The two that a kernel computes."""
    rounding: Rounding | None


def fuse_attention(
    outputs: Sequence[Tensor], has_kernel: Callable[[MatMul, MatMul, bool], bool]
) -> list[Tensor]:
    """`has_kernel` tells whether the device can run two products as one, with rounding or not."""
    order = ancestry(outputs)
    users: dict[Tensor, set[Tensor | None]] = defaultdict(set, {x: {None} for x in outputs})
    for node in order:
        for x in node.inputs:
            users[x].add(node)
    results = {
        node
        for node in order
        if isinstance(node, MatMul | CodeProduct)
        and (match := _match(node))
        and all(users[x] <= {*match.inside, node} for x in match.inside)
        and has_kernel(*match.products, match.rounding is not None)
    }
    return rewrite(outputs, _fused, only=results)


def _match(result: Tensor) -> Match | None:
    """If a product multiplies a softmax of scores by values."""
    if (left := _weights(result)) is None:
        return None
    weights, rounding = left
    softmax = _before_hiding_nan(weights)
    if not isinstance(softmax, Softmax) or softmax.axes != (softmax.rank - 1,):
        return None
    logits, visits = softmax.logits, itertools.count()

    def is_outside(x: Tensor) -> bool:
        return not isinstance(x, Elementwise) or not same_shape(x.shape, softmax.shape)

    def is_end(x: Tensor) -> bool:
        """A residual stream is elementwise all the way back to the model's input."""
        return next(visits) > MAX_LOGIT_NODES or is_outside(x)

    chain = [logits] if is_outside(logits) else ancestry([logits], is_end)
    whole = (x for x in chain if same_shape(x.shape, softmax.shape))
    found = [x for x in whole if isinstance(x, MatMul | CodeProduct)]
    if len(found) != 1 or len(chain) > MAX_LOGIT_NODES:
        return None
    (scores,) = found
    first, second = (_product(x, in_steps=rounding is not None) for x in (scores, result))
    if first is None or second is None or not same_shape(scores.shape[:-1], result.shape[:-1]):
        return None
    inside: list[Tensor] = [scores]
    for x in ancestry(result.inputs[:1], lambda x: x.serial <= scores.serial):
        if any(source in inside for source in x.inputs):
            inside.append(x)
    before_softmax = [x for x in inside[1:] if x.serial <= logits.serial]
    if not all(x in chain and not is_outside(x) for x in before_softmax):
        return None
    if any(x in inside for x in ancestry(second.inputs[1:], lambda x: x.serial <= scores.serial)):
        return None
    return Match(scores, logits, inside, softmax is not weights, (first, second), rounding)


def _weights(result: Tensor) -> tuple[Tensor, Rounding | None] | None:
    """A product's left side, from before any conversion or quantisation."""
    if isinstance(result, CodeProduct):
        return unrounded(result.a)
    left = result.inputs[0]
    return (_unconverted(left.inputs[0]), None) if isinstance(left, Packed) else None


def _product(node: Tensor, in_steps: bool) -> MatMul | None:
    if not isinstance(node, CodeProduct):
        return node if isinstance(node, MatMul) and not in_steps else None
    if node.geometry or (in_steps and node.dtype != FLOAT32):
        return None
    product = node.in_steps if in_steps else node.inputs[0]
    return product if isinstance(product, MatMul) else None


def _unconverted(x: Tensor) -> Tensor:
    while isinstance(x, Elementwise) and x.function in ("cast", "round_cast") and is_float(x.dtype):
        x = x.inputs[0]
    return x


def _before_hiding_nan(x: Tensor) -> Tensor:
    """PyTorch exports a softmax as `where(isnan(y), 0, y)`, which is `y` for finite results."""
    match x:
        case Elementwise(function="where", inputs=(Elementwise(function="isnan") as test, _, y)):
            if test.inputs[0] is y and may_assume(FINITE):
                return _unconverted(y)
    return x


def _fused(result: Tensor) -> Tensor:
    if not (match := _match(result)):  # Fusing an earlier one has changed its surroundings.
        return result
    first, second = match.products
    scores: Tensor = Scores(first.shape, first.dtype)
    scores.origin = match.scores.origin
    twins = {match.scores: _scaled(match, match.scores, scores)}
    for x in match.inside[1:]:
        if x.serial <= match.logits.serial:
            twins[x] = x.with_inputs([twins.get(y, y) for y in x.inputs])
    logits = twins[match.logits]
    operands = *first.inputs, second.inputs[1], logits, *_limit(logits)
    # Padding on the left sees no key, and its NaN would have every such prompt done twice.
    fused = Attention(*operands, zero_if_blind=match.hides_nan, rounding=match.rounding)
    return _scaled(match, result, apply("expect_finite", fused) if match.hides_nan else fused)


def _scaled(match: Match, product: Tensor, sums: Tensor) -> Tensor:
    return product.scaled(sums) if match.rounding and isinstance(product, CodeProduct) else sums


def _limit(logits: Tensor) -> tuple[Tensor, ...]:
    """If the logits end in `where(key < limit, ..., -inf)`, that limit."""
    match logits:
        case Elementwise(
            function="where",
            inputs=(
                Elementwise(function="less", inputs=(Iota() as key, limit)),
                _,
                Constant() as fill,
            ),
        ):
            is_by_query = limit.dtype == INT32 and (not limit.rank or same(limit.shape[-1], 1))
            is_hiding = same(fill.size, 1) and fill.load().item() == -math.inf
            if is_by_query and is_hiding and same(key.size, logits.shape[-1]):
                return (limit,)
    return ()
