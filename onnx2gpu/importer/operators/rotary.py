"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2gpu.graph.dtypes import INT32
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
from onnx2gpu.graph.tensor import Tensor, cast, constant
from onnx2gpu.importer.operators.arguments import check_choice
from onnx2gpu.importer.operators.attention import join_heads, split_heads
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError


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


def _contrib_rotation(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """The attributes that com.microsoft's operators share, once the angles are looked up."""
    if is_packed_batching or scale != 1:
        raise UnsupportedError("is_packed_batching and scale are not supported")
    if 0 < rotary_embedding_dim < 2 * cos.shape[-1]:
        # The schema allows it, but ONNX Runtime then reads the cache with the wrong row length.
        raise UnsupportedError("a cache wider than half of rotary_embedding_dim is not supported")
    if x.rank == 3 and not num_heads:
        num_heads = int(x.shape[2] // (2 * cos.shape[-1]))
    return rotary_embedding(
        x,
        cos,
        sin,
        interleaved=interleaved == 1,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _check_caches(x: Tensor, cos_cache: Tensor, sin_cache: Tensor) -> None:
    is_table = cos_cache.rank == 2 and not cos_cache.is_empty
    if x.rank not in (3, 4) or not is_table or sin_cache.shape != cos_cache.shape:
        caches = f"{list(cos_cache.shape)} and {list(sin_cache.shape)}"
        raise ModelError(f"caches of {caches} cannot turn {list(x.shape)}")


@operator("com.microsoft.RotaryEmbedding", like=_contrib_rotation)
def contrib_rotary_embedding(
    x: Tensor, position_ids: Tensor, cos_cache: Tensor, sin_cache: Tensor, **attributes: Any
) -> Tensor:
    _check_caches(x, cos_cache, sin_cache)
    if position_ids.rank < 2:  # only the first position is given
        position_ids = reshape(cast(position_ids, INT32), [1, 1]) + iota(x.shape[-2], INT32)
    cos, sin = (take(cache, position_ids, 0) for cache in (cos_cache, sin_cache))
    return _contrib_rotation(x, cos, sin, **attributes)


@operator("com.microsoft.MRotaryEmbedding", like=_contrib_rotation)
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    **attributes: Any,
) -> Tensor:
    """A token has a position in time, height and width, and each pair follows one of them."""
    check_choice("mrope_layout", mrope_layout, (0, 1))
    _check_caches(x, cos_cache, sin_cache)
    pairs = int(cos_cache.shape[1])
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise ModelError(f"mrope_section {list(mrope_section)} does not divide {pairs} pairs in 3")
    if position_ids.rank != 3 or position_ids.shape[0] != 3:
        raise ModelError(f"position_ids of {list(position_ids.shape)} is not [3, batch, sequence]")
    if mrope_layout:  # the three take turns, and time fills in when another has had its share
        streams = [i % 3 if i // 3 < mrope_section[i % 3] else 0 for i in range(pairs)]
    else:
        streams = np.repeat(range(3), mrope_section).tolist()
    positions = take(move_axis(position_ids, 0, -1), constant(streams, INT32), -1)
    cos, sin = (lookup(cache, [positions, 2], positions.shape) for cache in (cos_cache, sin_cache))
    return _contrib_rotation(x, cos, sin, **attributes)
