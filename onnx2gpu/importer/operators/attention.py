"""Attention and what goes with it: rotary embeddings and the key-value cache.

Heads are kept as [batch, heads, sequence, head size].
"""

import math
from functools import reduce as combine
from typing import NamedTuple

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import BOOL, INT32
from onnx2gpu.graph.movement import (
    concat,
    iota,
    lookup,
    move_axis,
    narrow,
    normal_axis,
    pad,
    reindex,
    replaced,
    reshape,
    take,
    unsqueeze,
)
from onnx2gpu.graph.reduction import reduce, softmax
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.tensor import Tensor, apply, cast, equal, full, where
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError


class Attended(NamedTuple):
    """The result of attention, and the scores at each stage on the way to it."""

    output: Tensor
    scaled: Tensor
    capped: Tensor
    biased: Tensor
    weights: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float | None,
    softcap: float = 0.0,
) -> Attended:
    """Scaled dot-product attention. Neighbouring heads of `q` may share one of `k` and `v`."""
    k, v = _shared(k, q.shape[1]), _shared(v, q.shape[1])
    scaled = matmul(q, move_axis(k, -1, -2)) * (scale or 1 / math.sqrt(int(q.shape[-1]) or 1))
    capped = softcap * apply("tanh", scaled * (1 / softcap)) if softcap > 0 else scaled
    biased = capped if bias is None else capped + bias
    weights = softmax(biased, [-1])
    return Attended(matmul(weights, v), scaled, capped, biased, weights)


def _shared(x: Tensor, heads: Size) -> Tensor:
    if x.shape[1] == heads:
        return x
    if x.shape[1] < 1 or heads % x.shape[1]:
        raise ModelError(f"{heads} query heads cannot share {x.shape[1]} key and value heads")
    group = int(heads) // int(x.shape[1])
    return reindex(x, replaced(x.shape, 1, heads), lambda p: replaced(p, 1, p[1] // group))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, sequence, hidden], unless the heads are apart already."""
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


def per_batch(x: Tensor) -> Tensor:
    """Positions, one for each entry of the batch, to broadcast against the scores."""
    return reshape(cast(x, INT32), [x.size, 1, 1, 1])


def distances(q: Tensor, k: Tensor, offset: "Tensor | Size") -> Tensor:
    """How far each key lies before each query, if the first query is at `offset`."""
    return iota(q.shape[2], INT32, trailing=1) + offset - iota(k.shape[2], INT32)


def masked(bias: Tensor | None, conditions: list[Tensor], like: Tensor) -> Tensor | None:
    """Make the bias minus infinity wherever a condition fails."""
    if not conditions:
        return bias
    bias = full((), 0, like.dtype) if bias is None else bias
    return where(combine(Tensor.__and__, conditions), bias, -math.inf)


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
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if qk_matmul_output_mode not in range(4):
        raise ModelError(f"qk_matmul_output_mode {qk_matmul_output_mode} is not from 0 to 3")
    q = split_heads(query, q_num_heads)
    k = appended(past_key, split_heads(key, kv_num_heads))
    v = appended(past_value, split_heads(value, kv_num_heads))

    bias, conditions = None, []
    offset: Tensor | Size = 0 if past_key is None else past_key.shape[2]
    if nonpad_kv_seqlen is not None:
        offset = per_batch(nonpad_kv_seqlen) - q.shape[2]
        conditions.append(iota(k.shape[2], INT32) < per_batch(nonpad_kv_seqlen))
    if attn_mask is not None:
        if attn_mask.rank and attn_mask.shape[-1] < k.shape[2]:
            fill = 0 if attn_mask.dtype == BOOL else -math.inf
            attn_mask = pad(attn_mask, [0], [k.shape[2] - attn_mask.shape[-1]], fill)
        if attn_mask.dtype == BOOL:
            conditions.append(attn_mask)
        else:
            bias = cast(attn_mask, q.dtype)
    may_hide_all = bool(conditions) or bias is not None or left_window_size >= 0
    behind, farthest = distances(q, k, offset), 2**31 - 1
    if is_causal or right_window_size >= 0:
        conditions.append(behind >= (0 if is_causal else -min(right_window_size, farthest)))
    if left_window_size >= 0:
        conditions.append(behind <= min(left_window_size, farthest))
    bias = masked(bias, conditions, q)

    if bias is None or not may_hide_all:
        output, *stages = attend(q, k, cast(v, q.dtype), bias, scale, softcap)
    else:  # a query that sees no key gives zeros
        blind = equal(reduce("max", bias, [-1]) if bias.rank else bias, -math.inf)
        result = attend(q, k, cast(v, q.dtype), where(blind, 0, bias), scale, softcap)
        output, weights = where(blind, 0, result.output), where(blind, 0, result.weights)
        stages = [result.scaled, result.capped, result.capped + bias, weights]
    return join_heads(output) if query.rank == 3 else output, k, v, stages[qk_matmul_output_mode]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn pairs at the start of each head by the angles of [batch, sequence, pairs]."""
    *outer, size = x.shape
    if cos.rank != 3 or cos.shape != sin.shape or 2 * cos.shape[2] > size:
        raise ModelError(f"angles of {list(cos.shape)} do not fit heads of {list(x.shape)}")
    count = cos.shape[2]
    side = -1 if interleaved else -2
    pairs = reshape(narrow(x, -1, 0, 2 * count), [*outer, *replaced((count, count), side, 2)])
    cos, sin = (unsqueeze(cast(table, x.dtype), 1, side) for table in (cos, sin))
    signs = cast(2 * iota(2, INT32, trailing=-1 - side) - 1, x.dtype)
    turned = pairs * cos + narrow(pairs, side, 1, 2, -1) * signs * sin
    rest = narrow(x, -1, 2 * count, size - 2 * count)
    return concat([reshape(turned, [*outer, 2 * count]), rest], -1)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    turned = rotary_embedding_dim or heads.shape[-1]
    if not cos_cache.rank or 2 * cos_cache.shape[-1] != turned:
        raise ModelError(f"a cache of {list(cos_cache.shape)} cannot turn {turned} elements")
    if position_ids is not None:
        cos_cache, sin_cache = take(cos_cache, position_ids, 0), take(sin_cache, position_ids, 0)
    result = rotate(heads, cos_cache, sin_cache, interleaved)
    return join_heads(result) if x.rank == 3 else result


def overwrite(cache: Tensor, update: Tensor, sources: Tensor, axis: int) -> Tensor:
    """Take each element from position `sources` along an axis of `update`, where there is one."""
    if update.is_empty:
        return cache
    inside = (sources >= 0) & (sources < update.shape[axis])
    coordinates: list[Tensor | int] = list(range(cache.rank))
    coordinates[axis] = where(inside, sources, 0)
    return where(inside, lookup(update, coordinates, cache.shape), cache)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normal_axis(axis, cache.rank)
    if not axis or mode not in ("linear", "circular"):
        raise ModelError(f"cannot write along axis {axis} in the mode {mode!r}")
    capacity = cache.shape[axis]
    if replaced(update.shape, axis, capacity) != cache.shape or update.shape[axis] > capacity:
        raise ModelError(f"an update of {list(update.shape)} does not fit {list(cache.shape)}")
    sources = iota(capacity, INT32, trailing=cache.rank - axis - 1)
    if write_indices is None or update.is_empty:
        return overwrite(cache, update, sources, axis)
    starts = reshape(write_indices, [cache.shape[0], *[1] * (cache.rank - 1)])
    if mode == "circular":
        return overwrite(cache, update, (sources - cast(starts, INT32)) % capacity, axis)
    # Looking the start up among those that fit makes any other an error when the model runs.
    fitting = iota(capacity - update.shape[axis] + 1, INT32)
    starts = take(fitting, where(starts < 0, capacity + 1, starts), 0)
    return overwrite(cache, update, sources - starts, axis)
