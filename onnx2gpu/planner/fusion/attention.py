"""Recognises attention, however it was spelled, so that it becomes one kernel."""

import itertools

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.reduction import Softmax
from onnx2gpu.graph.sizes import same_shape
from onnx2gpu.graph.tensor import Elementwise, Tensor, ancestry
from onnx2gpu.planner.mma import fragments
from onnx2gpu.planner.options import Options

MAX_HEAD_WIDTH = 128
"""A subgroup keeps its queries and its results in registers."""
MAX_SCORE_OPERATIONS = 16
MIN_BINDINGS = 32
MIN_SHARED_BYTES = 32_768


def attention_before(node: Tensor, options: Options) -> list[Tensor] | None:
    """If `node` multiplies a softmax of scores by values, all from the scores' product up to it."""
    if not isinstance(node, MatMul) or not isinstance(weights := node.inputs[0], Packed):
        return None
    softmax = weights.inputs[0]
    while _is_conversion(softmax):
        softmax = softmax.inputs[0]
    if not isinstance(softmax, Softmax) or softmax.axes != (softmax.rank - 1,):
        return None

    def is_outside(x: Tensor) -> bool:
        return not isinstance(x, Elementwise) or not same_shape(x.shape, softmax.shape)

    visits = itertools.count()

    def is_end(x: Tensor) -> bool:
        """A residual stream is elementwise all the way back to the model's input."""
        return next(visits) > 2 * MAX_SCORE_OPERATIONS or is_outside(x)

    chain = [softmax.logits] if is_outside(softmax.logits) else ancestry([softmax.logits], is_end)
    products = [x for x in chain if isinstance(x, MatMul) and same_shape(x.shape, softmax.shape)]
    if len(products) != 1 or len(chain) > 2 * MAX_SCORE_OPERATIONS:
        return None
    (scores,) = products
    if not _fits(scores, node, options):
        return None
    inside: list[Tensor] = [scores]
    for x in ancestry([weights], lambda x: x.serial <= scores.serial):
        if any(source in inside for source in x.inputs):
            inside.append(x)
    is_pointwise = all(x in chain or x.serial > softmax.logits.serial for x in inside)
    return (
        inside if is_pointwise and not any(map(is_outside, set(inside[1:]) & set(chain))) else None
    )


def attention_engine(
    scores: MatMul, result: MatMul, options: Options
) -> fragments.Fragments | None:
    in_half = options.in_half(scores.dtype, [scores.origin, result.origin])
    return fragments.offer(scores, in_half, options.capabilities, in_attention=True)


def _is_conversion(x: Tensor) -> bool:
    is_cast = isinstance(x, Elementwise) and x.function in ("cast", "round_cast")
    return is_cast and is_float(x.dtype)


def _fits(scores: MatMul, result: MatMul, options: Options) -> bool:
    widths = scores.inputs[0].shape[-1], result.shape[-1]
    return (
        all(isinstance(width, int) and width <= MAX_HEAD_WIDTH for width in widths)
        and same_shape(scores.shape[:-1], result.shape[:-1])
        and scores.dtype == result.dtype
        and attention_engine(scores, result, options) is not None
        and options.capabilities.max_bindings >= MIN_BINDINGS
        and options.capabilities.shared_bytes >= MIN_SHARED_BYTES
    )
