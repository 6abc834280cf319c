"""com.microsoft's GroupQueryAttention: norms, rotary embedding, the cache's write and attention."""

import math
from functools import partial

from onnx2gpu.graph.caches import Cache, overwrite, updated
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.host import read_sizes
from onnx2gpu.graph.movement import iota, narrow, pad, replaced, reshape, take
from onnx2gpu.graph.sizes import Size, larger, same
from onnx2gpu.graph.speculation import UNPADDED, may_assume
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, equal, full, maximum, where
from onnx2gpu.importer.operators.arguments import check_choice, check_least, scalar
from onnx2gpu.importer.operators.attention import (
    Visibility,
    appended,
    attend,
    check_together,
    join_heads,
    per_batch,
    split_heads,
)
from onnx2gpu.importer.operators.kv_cache import CacheFormat, below, check_fits, is_below
from onnx2gpu.importer.operators.normalization import rms_normalization
from onnx2gpu.importer.operators.rotary import rotate
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError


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
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Tensor, ...]:
    """Keys and values of no tokens borrow the cache of another layer, which has written to it."""
    if qk_output or sliding_window_cache:
        raise UnsupportedError("qk_output and sliding_window_cache are not supported")
    check_choice("causal", causal, (0, 1))
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise UnsupportedError("local_window_size must be -1, or positive in causal attention")
    check_least(1, num_heads=num_heads, kv_num_heads=kv_num_heads)
    CacheFormat.check(k_quant_type, k_scale, kv_cache_bit_width)
    CacheFormat.check(v_quant_type, v_scale, kv_cache_bit_width)
    if do_rotary == 1 and (cos_cache is None or sin_cache is None):
        raise ModelError("do_rotary needs cos_cache and sin_cache")
    check_together(past_key=past_key, past_value=past_value)
    check_together(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    if k.shape[2] not in (q.shape[2], 0):  # ONNX Runtime's kernels align these differently
        raise UnsupportedError(f"{k.shape[2]} new keys for {q.shape[2]} queries are not supported")

    (total,) = read_sizes(scalar(total_sequence_length))
    capacity = _capacity(past_key, k, total)
    lengths = per_batch("seqlens_k", seqlens_k, q) + 1
    starts: Tensor | Size
    if appends := query_seqlens is None and _may_append(past_key, past_value, k, total):
        starts = capacity - k.shape[2]
    elif query_seqlens is not None:
        starts = lengths - below(per_batch("query_seqlens", query_seqlens, q), q.shape[2] + 1)
    else:  # only a first prompt can be shorter than the queries: it is padded on the right
        starts = maximum(lengths - q.shape[2], 0)

    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_normalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary == 1 and cos_cache is not None and sin_cache is not None:
        positions = _positions(q, starts, position_ids, total if query_seqlens is None else None)
        cos, sin = take(cos_cache, positions, 0), take(sin_cache, positions, 0)
        q, k = (x if x.is_empty else rotate(x, cos, sin, rotary_interleaved == 1) for x in (q, k))

    key_format = CacheFormat.of(k, k_quant_type, k_scale, kv_cache_bit_width)
    value_format = CacheFormat.of(v, v_quant_type, v_scale, kv_cache_bit_width)
    is_shared = False
    # Checking the lengths once for each result is cheaper than wherever they are used.
    if appends:
        present_key = appended(past_key, key_format.encode(k))
        present_value = appended(past_value, value_format.encode(v))
        is_valid = apply("expect_unpadded", equal(lengths, capacity))
    else:
        assert isinstance(starts, Tensor)
        if not same(v.shape[2], 1):
            v = _with_finite_padding(v, lengths - starts)
        kept = lengths if k.is_empty else starts
        is_valid = is_below(per_batch("seqlens_k", seqlens_k, q), capacity)
        is_shared = query_seqlens is None and _has_room(past_key, past_value, k, total)
        write = _shared if is_shared else partial(_present, capacity=capacity)
        kept = where(is_valid, kept, -1) if is_shared else kept
        present_key = write(past_key, key_format.encode(k), kept)
        present_value = write(past_value, value_format.encode(v), kept)

    if attention_bias is not None:
        if attention_bias.rank != 4 or attention_bias.shape[3] < total:
            shape = list(attention_bias.shape)
            raise ModelError(f"an attention_bias of {shape} does not cover {total} keys")
        attention_bias = pad(attention_bias, [0], [capacity - attention_bias.shape[3]])
    if head_sink is not None:
        head_sink = reshape(head_sink, [num_heads])
    elif smooth_softmax == 1:
        head_sink = full((), 0, q.dtype)
    left = local_window_size - 1 if local_window_size > 0 else None
    result = attend(
        q,
        key_format.decode(present_key),
        value_format.decode(present_value),
        Visibility(None if appends else lengths, starts, left, right=0 if causal else None),
        bias=attention_bias,
        scale=scale,
        softcap=softcap,
        sink=head_sink,
        # Padding may lie more than a window after the last token.
        zero_if_blind=left is not None and not appends and not same(q.shape[2], 1),
        unused_are_finite=not is_shared,
    )
    return join_heads(where(is_valid, result.output, 0)), present_key, present_value


def _may_append(past_key: Tensor | None, past_value: Tensor | None, k: Tensor, total: Size) -> bool:
    """Whether to assume that the new keys follow all cached ones, in every sequence."""
    if not (isinstance(past_key, Cache) and isinstance(past_value, Cache)) or k.is_empty:
        return False
    is_often_padded = past_key.is_empty and k.shape[0] > 1
    if is_often_padded or not may_assume(UNPADDED):
        return False
    return past_key.shape[:3] == past_value.shape[:3] and total == past_key.shape[2] + k.shape[2]


def _has_room(past_key: Tensor | None, past_value: Tensor | None, k: Tensor, total: Size) -> bool:
    """Whether past and present can share a buffer."""
    if past_key is None or past_value is None or k.is_empty:
        return False
    return total <= past_key.shape[2] >= k.shape[2] and past_key.shape[:3] == past_value.shape[:3]


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> list[Tensor]:
    check_together(key=key, value=value)
    if any(x is not None and x.rank != 3 for x in (query, key, value)):
        raise ModelError("query, key and value must be [batch, sequence, hidden]")
    if key is not None and value is not None:
        return [split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)]
    packed = split_heads(query, heads + 2 * kv_heads)
    parts = (0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)
    return [narrow(packed, 1, start, count) for start, count in parts]


def _capacity(past: Tensor | None, k: Tensor, total: Size) -> Size:
    """The cache grows to `total` positions, unless it has room."""
    if past is not None and past.rank != 4:
        raise ModelError(f"a cache of {list(past.shape)} is not [batch, heads, sequence, size]")
    length = 0 if past is None else past.shape[2]
    if not 1 <= total <= length + k.shape[2]:
        keys = f"{length} cached and {k.shape[2]} new keys"
        raise ModelError(f"a total_sequence_length of {total} does not fit {keys}")
    return length + larger(total - length, 0)


def _positions(
    q: Tensor, starts: "Tensor | Size", given: Tensor | None, total: "Size | None"
) -> Tensor:
    """Of each token. If they are `total` in number they are a first prompt."""
    batch, _, count, _ = q.shape
    if given is None:
        first = reshape(starts, [batch, 1]) if isinstance(starts, Tensor) else starts
        return reshape(iota(count, INT32), [1, count]) + first
    if given.shape != (batch, count):
        raise ModelError(f"position_ids of {list(given.shape)} is not [{batch}, {count}]")
    if total is None or given.is_empty:
        return given
    # Of a first prompt's positions, the schema takes only the first.
    counted = narrow(narrow(given, 0, 0, 1), 1, 0, 1) + cast(iota(count, INT32), given.dtype)
    return where(equal(constant(total), count), counted, given)


def _with_finite_padding(v: Tensor, count: Tensor) -> Tensor:
    """The tokens after the first `count` enter the cache too, where they get a weight of 0."""
    is_token = iota(v.shape[2], INT32, trailing=1) < count
    return where(is_token | (abs(v) < math.inf), v, 0)


def _shared(past: Tensor | None, x: Tensor, kept: Tensor) -> Tensor:
    assert past is not None
    check_fits(x, past, 2)
    return updated(past, x, kept, 2, clears_rest=True)


def _present(past: Tensor | None, x: Tensor, kept: Tensor, capacity: Size) -> Tensor:
    """The first `kept` entries of the past, then `x`, then zeros."""
    past = full(replaced(x.shape, 2, 0), 0, x.dtype) if past is None else past
    check_fits(x, past, 2)
    sources = iota(capacity, INT32, trailing=1) - kept
    cache = pad(past, [0, 0], [capacity - past.shape[2], 0])
    return overwrite(where(sources < 0, cache, 0), x, sources, 2)
