"""The attention operators of the com.microsoft domain."""

from collections.abc import Sequence
from typing import Any

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.host import read_sizes
from onnx2gpu.graph.movement import (
    concat,
    iota,
    move_axis,
    narrow,
    pad,
    replaced,
    reshape,
    take,
    unsqueeze,
)
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import Size, larger
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, full, maximum, minimum, where
from onnx2gpu.importer.operators.attention import (
    Attended,
    appended,
    attend,
    distances,
    join_heads,
    masked,
    overwrite,
    per_batch,
    rotary_embedding,
    split_heads,
)
from onnx2gpu.importer.operators.normalization import rms_normalization
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError


def _refuse(**features: object) -> None:
    for name, given in features.items():
        if isinstance(given, Tensor) or given:
            raise UnsupportedError(f"{name} is not supported")


def _unstack(x: Tensor, axis: int, count: int) -> list[Tensor]:
    if x.rank != 5 or x.shape[axis] != count:
        raise ModelError(f"{list(x.shape)} does not pack {count} tensors along axis {axis}")
    return [take(x, constant(i), axis) for i in range(count)]


def _split(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    if not x.rank or len(widths) != 3 or sum(widths) != x.shape[-1]:
        raise ModelError(f"{list(x.shape)} does not hold a query, key and value of {list(widths)}")
    return [narrow(x, -1, sum(widths[:i]), width) for i, width in enumerate(widths)]


def _visible_keys(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Read a padding mask in any of its forms."""
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if mask.rank == 1 and mask.shape[0] in (batch, 2 * batch, 3 * batch + 2):
        visible = iota(keys, INT32) < per_batch(narrow(mask, 0, 0, batch))
        if mask.shape[0] == 2 * batch:
            visible = visible & (iota(keys, INT32) >= per_batch(narrow(mask, 0, batch, batch)))
        return visible
    if mask.rank in (2, 3):
        return unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
    if mask.rank == 4 and mask.shape[2] >= keys and mask.shape[3] >= keys >= queries:
        return narrow(narrow(mask, 2, keys - queries, queries), 3, 0, keys) > 0
    raise ModelError(f"a mask of {list(mask.shape)} does not fit {batch} sequences of {keys}")


def _attend_with_padding(
    heads: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    causal_offset: "Size | None",
    scale: float,
    mask_filter_value: float,
) -> Attended:
    q, k, v = heads
    if mask is not None:
        penalty = where(_visible_keys(mask, q, k), full((), 0, q.dtype), mask_filter_value)
        bias = penalty if bias is None else bias + penalty
    if causal_offset is not None:
        bias = masked(bias, [distances(q, k, causal_offset) >= 0], q)
    return attend(q, k, v, bias, scale)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:
        heads = [move_axis(x, 2, 1) for x in _unstack(query, 3, 3)]
    elif value is None:
        heads = [split_heads(query, num_heads), *(move_axis(x, 2, 1) for x in _unstack(key, 3, 2))]
    else:
        heads = [split_heads(x, num_heads) for x in (query, key, value)]
    if bias is not None:
        parts = _split(bias, [x.shape[1] * x.shape[3] for x in heads])
        # Keys and values that arrive as heads come from a cache, and have their bias already.
        for i in range(1 if key is not None and key.rank == 4 else 3):
            heads[i] = heads[i] + reshape(parts[i], [num_heads, 1, -1])
    q, k, v = heads[0], appended(past_key, heads[1]), appended(past_value, heads[2])
    offset = k.shape[2] - heads[1].shape[2] if unidirectional else None
    result = _attend_with_padding(
        (q, k, v), key_padding_mask, attention_bias, offset, scale, mask_filter_value
    )
    return join_heads(result.output), k, v, result.biased


def attend_to_projection(
    projected: Tensor,
    mask_index: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = _split(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = map(appended, _unstack(past, 0, 2), (k, v))
    offset = k.shape[2] - q.shape[2] if unidirectional else None
    result = _attend_with_padding(
        (q, k, v), mask_index, attention_bias, offset, scale, mask_filter_value
    )
    if output_count == 1:  # then keys and values may differ in size
        return (join_heads(result.output),)
    return join_heads(result.output), concat([unsqueeze(k, 0), unsqueeze(v, 0)], 0)


@operator("com.microsoft.Attention", like=attend_to_projection)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = matmul(x, weights) if bias is None else matmul(x, weights) + bias
    return attend_to_projection(projected, mask_index, past, attention_bias, **attributes)


@operator("com.microsoft.RotaryEmbedding")
def contrib_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if x.rank not in (3, 4) or cos_cache.rank != 2 or cos_cache.is_empty:
        raise ModelError(f"a cache of {list(cos_cache.shape)} cannot turn {list(x.shape)}")
    if position_ids.rank < 2:  # only the first position is given
        position_ids = reshape(cast(position_ids, INT32), [1, 1]) + iota(x.shape[-2], INT32)
    if x.rank == 3 and not num_heads:
        num_heads = int(x.shape[2] // (2 * cos_cache.shape[1]))
    if 0 < rotary_embedding_dim < 2 * cos_cache.shape[1]:
        cos_cache, sin_cache = (
            narrow(cache, 1, 0, rotary_embedding_dim // 2) for cache in (cos_cache, sin_cache)
        )
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=int(2 * cos_cache.shape[1]),
    )


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",  # any other comes with a scale
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    _refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    _refuse(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q = narrow(packed, 1, 0, num_heads)
        k, v = (narrow(packed, 1, num_heads + i * kv_num_heads, kv_num_heads) for i in range(2))
    else:
        q, k, v = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=qk_norm_epsilon)
        k = rms_normalization(k, k_norm_weight, epsilon=qk_norm_epsilon)
    (total,) = read_sizes(reshape(total_sequence_length, [1]))
    lengths = per_batch(seqlens_k) + 1
    # Only a first prompt can be shorter than the queries: it is padded on the right.
    starts = maximum(lengths - q.shape[2], 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            position_ids = reshape(starts, [-1, 1]) + iota(q.shape[2], INT32)
        q, k = (
            contrib_rotary_embedding(
                x, position_ids, cos_cache, sin_cache, interleaved=rotary_interleaved
            )
            for x in (q, k)
        )
    k, v = _cached(past_key, k, starts, total), _cached(past_value, v, starts, total)

    behind, conditions = distances(q, k, starts), [iota(k.shape[2], INT32) < lengths]
    if causal:
        conditions.append(behind >= 0)
    if local_window_size > 0:  # padding looks as far back as the last token does
        conditions.append(
            minimum(behind, lengths - 1 - iota(k.shape[2], INT32)) < local_window_size
        )
    if attention_bias is not None:
        attention_bias = pad(attention_bias, [0], [k.shape[2] - attention_bias.shape[-1]])
    result = attend(q, k, v, masked(attention_bias, conditions, q), scale, softcap)
    if head_sink is None and smooth_softmax != 1:
        return join_heads(result.output), k, v
    sink = 0 if head_sink is None else reshape(head_sink, [num_heads, 1, 1])
    return join_heads(result.output * _share_beside(sink, result.biased)), k, v


def _cached(past: Tensor | None, x: Tensor, starts: Tensor, total: Size) -> Tensor:
    """Write `x` into the cache, which grows to `total` positions unless it has room."""
    past = full(replaced(x.shape, 2, 0), 0, x.dtype) if past is None else past
    cache = pad(past, [0, 0], [larger(total - past.shape[2], 0), 0])
    return overwrite(cache, x, iota(cache.shape[2], INT32, trailing=1) - starts, 2)


def _share_beside(sink: Tensor | int, scores: Tensor) -> Tensor:
    """The weight that is left to the keys when one more score takes part in the softmax."""
    largest = reduce("max", scores, [-1])
    total = reduce("add", apply("exp", scores - largest), [-1])
    return total / (total + apply("exp", sink - largest))
