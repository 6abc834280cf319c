"""com.microsoft's MultiHeadAttention and Attention, which share their forms of padding mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2gpu.graph.caches import updated
from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import FLOAT32, INT32
from onnx2gpu.graph.host import read_sizes
from onnx2gpu.graph.movement import (
    concat,
    iota,
    lookup,
    move_axis,
    narrow,
    replaced,
    reshape,
    take,
    unsqueeze,
)
from onnx2gpu.graph.sizes import Size, same
from onnx2gpu.graph.tensor import Tensor, constant, full, where
from onnx2gpu.importer.operators.arguments import check_least, scalar
from onnx2gpu.importer.operators.attention import (
    Visibility,
    appended,
    attend,
    check_together,
    join_heads,
    per_batch,
    split_heads,
)
from onnx2gpu.importer.operators.kv_cache import below, check_fits
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_MASK_FILTER_VALUE = -10000.0
_FUTURE_SCORE = float(np.finfo(FLOAT32).min)
"""What the output `qk` holds for the keys that causal attention hides."""


def _unstack(x: Tensor, axis: int, count: int) -> list[Tensor]:
    if x.rank != 5 or x.shape[axis] != count:
        raise ModelError(f"{list(x.shape)} does not pack {count} tensors along axis {axis}")
    return [take(x, constant(i), axis) for i in range(count)]


def _split(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    if not x.rank or len(widths) != 3 or sum(widths) != x.shape[-1]:
        raise ModelError(f"{list(x.shape)} does not hold a query, key and value of {list(widths)}")
    return [narrow(x, -1, sum(widths[:i]), width) for i, width in enumerate(widths)]


def _unpadded(mask: Tensor, q: Tensor, keys: Size) -> tuple[Tensor, Tensor | None]:
    """Read a padding mask in any of its forms: which keys count, and their number if it says."""
    batch, queries = q.shape[0], q.shape[2]
    if mask.rank == 1 and mask.shape[0] in (batch, 2 * batch, 3 * batch + 2):
        ends, key = per_batch("the mask", narrow(mask, 0, 0, batch), q), iota(keys, INT32)
        if mask.shape[0] != 2 * batch:
            return key < ends, ends
        return (key < ends) & (key >= per_batch("the mask", narrow(mask, 0, batch, batch), q)), None
    if mask.rank in (2, 3):
        return unsqueeze(mask, *range(1, 5 - mask.rank)) > 0, None
    if mask.rank == 4 and mask.shape[2] >= keys and mask.shape[3] >= keys >= queries:
        return narrow(narrow(mask, 2, keys - queries, queries), 3, 0, keys) > 0, None
    raise ModelError(f"a mask of {list(mask.shape)} does not fit {batch} sequences of {keys}")


def _attend_with_padding(
    heads: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    is_causal: bool,
    offset: Size,
    is_cached: bool,
    scale: float,
    mask_filter_value: float,
) -> tuple[Tensor, Tensor]:
    """The joined heads, and the scores. Padding only lowers a score, by `mask_filter_value`."""
    q, k, v = heads
    causality = visibility = Visibility(offset=offset, right=0 if is_causal else None)
    if mask is not None:
        counts, lengths = _unpadded(mask, q, k.shape[2])
        penalty = where(counts, full((), 0, q.dtype), mask_filter_value)
        bias = penalty if bias is None else bias + penalty
        if is_cached and lengths is not None and mask_filter_value <= _MASK_FILTER_VALUE:
            # Unused slots then have no weight, unless there is nothing else, and may hold NaN.
            visibility = causality._replace(lengths=where(lengths > 0, lengths, k.shape[2]))
    result = attend(q, k, v, visibility, bias=bias, scale=scale)
    past = causality.mask(q.shape[2], k.shape[2])
    scores = result.biased if past is None else where(past, result.biased, _FUTURE_SCORE)
    return join_heads(result.output), scores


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
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    check_least(1, num_heads=num_heads)
    check_together(past_key=past_key, past_value=past_value)
    if past_key is not None and output_count < 3:  # ONNX Runtime then ignores the past
        raise UnsupportedError("a past without present_key and present_value is not supported")
    q, new_k, new_v = _biased_heads(query, key, value, bias, num_heads)
    is_causal = unidirectional == 1
    if is_causal and new_k.shape[2] > q.shape[2]:
        # ONNX Runtime shows every key to the last query, and only the first few to the others.
        if q.shape[2] > 1:
            raise UnsupportedError("unidirectional is not supported with more keys than queries")
        is_causal = False

    if past_key is None or past_value is None or past_sequence_length is None:
        k, v = present = appended(past_key, new_k), appended(past_value, new_v)
    else:
        (used,) = read_sizes(scalar(past_sequence_length))
        present = _written(past_key, new_k, used), _written(past_value, new_v, used)
        k, v = (
            narrow(buffer, 2, 0, used + new.shape[2])
            if cache_indirection is None
            else appended(_history(buffer, used, cache_indirection, attention_bias), new)
            for buffer, new in zip(present, (new_k, new_v), strict=True)
        )
    offset = k.shape[2] - new_k.shape[2]
    is_cached = past_key is not None or (key is not None and key.rank == 4)
    output, scores = _attend_with_padding(
        (q, k, v),
        key_padding_mask,
        attention_bias,
        is_causal,
        offset,
        is_cached,
        scale,
        mask_filter_value,
    )
    return output, *present, scores


def _biased_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, count: int
) -> list[Tensor]:
    if key is None:
        heads = [split_heads(move_axis(x, 2, 1), count) for x in _unstack(query, 3, 3)]
    elif value is None:
        heads = [split_heads(query, count), *(move_axis(x, 2, 1) for x in _unstack(key, 3, 2))]
    else:
        heads = [split_heads(x, count) for x in (query, key, value)]
    if any(x.shape[1] != count for x in heads):
        raise ModelError(f"num_heads is {count}, but there are {[x.shape[1] for x in heads]} heads")
    if bias is not None:
        parts = _split(bias, [x.shape[1] * x.shape[3] for x in heads])
        # Keys and values that arrive as heads come from a cache, and have their bias already.
        for i in range(1 if key is not None and key.rank == 4 else 3):
            heads[i] = heads[i] + reshape(parts[i], [count, 1, -1])
    return heads


def _written(buffer: Tensor, x: Tensor, used: Size) -> Tensor:
    """A buffer that past and present share, with `x` after its `used` entries."""
    check_fits(x, buffer, 2)
    if not 0 <= used <= buffer.shape[2] - x.shape[2]:
        room = f"no room for {x.shape[2]} more in a buffer of {buffer.shape[2]}"
        raise ModelError(f"a past_sequence_length of {used} leaves {room}")
    return updated(buffer, x, constant(used, INT32), 2)


def _history(buffer: Tensor, used: Size, indirection: Tensor, bias: Tensor | None) -> Tensor:
    """The `used` entries in a beam search, where `indirection` names the beam that holds each."""
    batch, _, capacity, _ = buffer.shape
    shape = indirection.shape
    if len(shape) != 3 or (shape[0] * shape[1], shape[2]) != (batch, capacity):
        raise ModelError(f"a cache_indirection of {list(shape)} does not fit {list(buffer.shape)}")
    beams = shape[1]
    if bias is not None and bias.rank == 4 and beams > 1 and bias.shape[0] > 1:
        # The schema has a bias for each beam, and ONNX Runtime reads one for each search.
        raise UnsupportedError("cache_indirection is not supported with a bias for each beam")
    first_beam = iota(shape[0], INT32, trailing=2) * beams
    rows = first_beam + below(narrow(indirection, 2, 0, used), beams)
    rows = reshape(rows, [batch, 1, used, 1])
    return lookup(buffer, [rows, 1, 2, 3], replaced(buffer.shape, 2, used))


def attend_to_projection(
    projected: Tensor,
    mask_index: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")
    check_least(1, num_heads=num_heads)
    if projected.rank != 3:
        raise ModelError("the input must be [batch, sequence, hidden]")
    parts = _split(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = map(appended, _unstack(past, 0, 2), (k, v))
    if mask_index is not None and mask_index.rank == 2 and same(mask_index.shape[1], 1):
        mask_index = None  # it lowers all of a query's scores alike
    offset = k.shape[2] - q.shape[2]
    output, _ = _attend_with_padding(
        (q, k, v),
        mask_index,
        attention_bias,
        unidirectional == 1,
        offset,
        past is not None,
        scale,
        mask_filter_value,
    )
    if output_count == 1:  # then keys and values may differ in size
        return (output,)
    return output, concat([unsqueeze(k, 0), unsqueeze(v, 0)], 0)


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
