"""Scaled dot-product attention, in which every attention operator ends, and ONNX's Attention.

Heads are kept as [batch, heads, sequence, head size].
"""

import math
from functools import reduce as combine
from typing import NamedTuple

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import BOOL, INT32, highest, is_float
from onnx2gpu.graph.movement import concat, iota, move_axis, pad, reindex, replaced, reshape
from onnx2gpu.graph.reduction import reduce, softmax
from onnx2gpu.graph.sizes import Size, never_negative
from onnx2gpu.graph.tensor import (
    Tensor,
    apply,
    broadcast_shape,
    cast,
    constant,
    equal,
    full,
    maximum,
    minimum,
    where,
)
from onnx2gpu.importer.operators.arguments import check_choice
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_FARTHEST = int(highest(INT32)) // 2
"""No sequence is this long, and a position may be added to it."""


class Visibility(NamedTuple):
    """Which keys each query sees. Tensors hold a number for each sequence, as from `per_batch`."""

    lengths: Tensor | None = None
    """How many keys are valid."""
    offset: "Tensor | Size" = 0
    """The position of the first query among the keys."""
    left: int | None = None
    """How many keys a query sees before its own position. None is all."""
    right: int | None = None
    """Likewise after it, so 0 is causal."""

    def limit(self, queries: Size, keys: Size) -> Tensor | None:
        """For each query, the first key from which on it sees none. None if there is no such."""
        limits = [] if self.lengths is None else [self.lengths]
        if self.right is not None:
            beyond = min(self.right, _FARTHEST) + 1
            if isinstance(self.offset, Tensor) or not never_negative(self.offset + beyond - keys):
                limits.append(iota(queries, INT32, trailing=1) + self.offset + beyond)
        return combine(minimum, limits) if limits else None

    def window(self, queries: Size, keys: Size) -> Tensor | None:
        """True where a key is not too far before a query, or None if none can be."""
        if self.left is None:
            return None
        query = iota(queries, INT32, trailing=1) + self.offset
        return query - iota(keys, INT32) <= min(self.left, _FARTHEST)

    def mask(self, queries: Size, keys: Size) -> Tensor | None:
        """True where a query sees a key, or None if all do."""
        limit, window = self.limit(queries, keys), self.window(queries, keys)
        if limit is None:
            return window
        before_limit = iota(keys, INT32) < limit
        return before_limit if window is None else before_limit & window

    def blind(self, queries: Size, keys: Size) -> Tensor:
        """True for the queries that see no key."""
        query = iota(queries, INT32, trailing=1) + self.offset
        lengths = constant(keys, INT32) if self.lengths is None else minimum(self.lengths, keys)
        blind = lengths <= 0
        if self.right is not None:
            blind = blind | (-query > min(self.right, _FARTHEST))
        if self.left is not None:
            blind = blind | (query - (lengths - 1) > min(self.left, _FARTHEST))
        return blind


class Attended(NamedTuple):
    """The result of attention, and the scores at each stage on the way to it."""

    output: Tensor
    scaled: Tensor
    capped: Tensor
    biased: Tensor
    masked: Tensor
    weights: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
    zero_if_blind: bool = False,
    unused_are_finite: bool = False,
) -> Attended:
    """Neighbouring heads of `q` may share one of `k` and `v`.

    A `sink` is one more score for each head, which takes part in the softmax and has no value.
    A query that sees no key gives NaN, or zeros with `zero_if_blind`. Keys after the valid
    ones may hold anything, and so may their values unless `unused_are_finite`.
    """
    _check_operands(q, k, v, bias)
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    if visibility.lengths is not None and not unused_are_finite:  # a weight of 0 would not hide NaN
        v = where(iota(v.shape[2], INT32, trailing=1) < visibility.lengths, v, 0)
    scaled = matmul(q, move_axis(k, -1, -2)) * (scale or 1 / math.sqrt(int(q.shape[-1]) or 1))
    capped = softcap * apply("tanh", scaled * (1 / softcap)) if softcap > 0 else scaled
    biased = capped if bias is None else capped + bias
    lengths = q.shape[2], k.shape[2]
    window, limit = visibility.window(*lengths), visibility.limit(*lengths)
    windowed = biased if window is None else where(window, biased, -math.inf)
    logits = masked = _limited(windowed, limit)

    blind = _sees_no_key(visibility, bias, *lengths) if zero_if_blind else None
    if blind is not None:
        logits = _limited(where(blind, 0, windowed), None if limit is None else maximum(limit, 1))
    weights = softmax(logits, [-1])
    output = matmul(weights, v)
    if sink is not None:
        output = output * _share_beside(sink, masked)
    if blind is not None:
        output, weights = where(blind, 0, output), where(blind, 0, weights)
    return Attended(output, scaled, capped, biased, masked, weights)


def _limited(logits: Tensor, limit: Tensor | None) -> Tensor:
    """In the form from which kernels can tell that they need not read the later keys."""
    if limit is None:
        return logits
    return where(iota(logits.shape[-1], INT32) < limit, logits, -math.inf)


def _check_operands(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> None:
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or k.shape[:3] != v.shape[:3]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ModelError(f"the heads of queries, keys and values do not match: {shapes}")
    scores = (*q.shape[:3], k.shape[2])
    if bias is not None and broadcast_shape(scores, bias.shape) != scores:
        raise ModelError(f"a mask or bias of {list(bias.shape)} exceeds scores of {list(scores)}")


def repeat_heads(x: Tensor, heads: Size) -> Tensor:
    """Give each of so many heads the one of `x` that it shares with its neighbours."""
    if x.shape[1] == heads:
        return x
    if x.shape[1] < 1 or heads % x.shape[1]:
        raise ModelError(f"{heads} query heads cannot share {x.shape[1]} key and value heads")
    group = int(heads) // int(x.shape[1])
    return reindex(x, replaced(x.shape, 1, heads), lambda p: replaced(p, 1, p[1] // group))


def _sees_no_key(visibility: Visibility, bias: Tensor | None, queries: Size, keys: Size) -> Tensor:
    if bias is None:
        return visibility.blind(queries, keys)
    visible = visibility.mask(queries, keys)
    bias = bias if visible is None else where(visible, bias, -math.inf)
    return equal(reduce("max", bias, [-1]) if bias.rank else bias, -math.inf)


def _share_beside(sink: Tensor, scores: Tensor) -> Tensor:
    """The weight that is left to the keys when one more score takes part in the softmax."""
    largest = reduce("max", scores, [-1])
    total = reduce("add", apply("exp", scores - largest), [-1])
    return total / (total + apply("exp", reshape(sink, [-1, 1, 1]) - largest))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, sequence, hidden], unless the heads are apart already."""
    if not is_float(x.dtype):
        raise ModelError(f"heads must be floats, not {x.dtype}")
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"cannot split {list(x.shape)} into {heads} heads")
    return move_axis(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 2, 1)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return reshape(move_axis(x, 1, 2), [batch, length, heads * size])


def appended(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else concat([past, x], 2)


def per_batch(name: str, x: Tensor, q: Tensor) -> Tensor:
    """Positions, one for each sequence of `q`, shaped to broadcast against the scores."""
    if is_float(x.dtype) or x.size != q.shape[0]:
        raise ModelError(f"{name} must be {q.shape[0]} integers, not {x.dtype} {list(x.shape)}")
    return reshape(cast(x, INT32), [x.size, 1, 1, 1])


def check_together(**inputs: Tensor | None) -> None:
    if len({x is None for x in inputs.values()}) > 1:
        raise ModelError(f"{' and '.join(inputs)} must be given together")


@operator("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,  # kernels compute in float32 at least
    qk_matmul_output_mode: int = 0,
) -> tuple[Tensor, ...]:
    check_together(past_key=past_key, past_value=past_value)
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    q = split_heads(query, q_num_heads)
    k = appended(past_key, split_heads(key, kv_num_heads))
    v = appended(past_value, split_heads(value, kv_num_heads))

    visibility = Visibility(
        offset=0 if past_key is None else past_key.shape[2],
        left=left_window_size if left_window_size >= 0 else None,
        right=0 if is_causal else right_window_size if right_window_size >= 0 else None,
    )
    if nonpad_kv_seqlen is not None:
        lengths = per_batch("nonpad_kv_seqlen", nonpad_kv_seqlen, q)
        visibility = visibility._replace(lengths=lengths, offset=lengths - q.shape[2])
    bias = None if attn_mask is None else _as_bias(attn_mask, q, k.shape[2])
    may_hide_all = any(x is not None for x in (bias, visibility.lengths, visibility.left))
    result = attend(
        q,
        k,
        cast(v, q.dtype),
        visibility,
        bias=bias,
        scale=scale,
        softcap=softcap,
        zero_if_blind=may_hide_all,
    )
    scores = result.scaled, result.capped, result.masked, result.weights
    output = join_heads(result.output) if query.rank == 3 else result.output
    return output, k, v, scores[qk_matmul_output_mode]


def _as_bias(mask: Tensor, q: Tensor, keys: Size) -> Tensor:
    """A mask that is too short hides the remaining keys."""
    if mask.rank and mask.shape[-1] < keys:
        mask = pad(mask, [0], [keys - mask.shape[-1]], 0 if mask.dtype == BOOL else -math.inf)
    if mask.dtype == BOOL:
        return where(mask, full((), 0, q.dtype), -math.inf)
    return cast(mask, q.dtype)
