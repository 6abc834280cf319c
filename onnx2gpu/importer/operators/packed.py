"""Weights whose codes are packed into bytes. They stay packed until a kernel loads them."""

import numpy as np

from onnx2gpu.graph.contraction import linear, matmul
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import (
    FLOAT32,
    INT32,
    INT64,
    UINT8,
    UINT32,
    DType,
    is_computed_in_float32,
)
from onnx2gpu.graph.folding import Recipe
from onnx2gpu.graph.movement import (
    narrow,
    normal_axis,
    replaced,
    reshape,
    take,
    transpose,
)
from onnx2gpu.graph.quantized import Dequantize
from onnx2gpu.graph.sizes import Size, ceil_div
from onnx2gpu.graph.tensor import Constant, Tensor, apply, cast, constant, expand, full, where
from onnx2gpu.importer.constants import FourBit
from onnx2gpu.importer.operators.arguments import check_choice, check_least, check_rank
from onnx2gpu.importer.operators.quantization import spread
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_BNB_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_BNB_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]
_BNB_LEVELS = [*_BNB_FP4, *(-level for level in _BNB_FP4)], _BNB_NF4
"""What the codes of bitsandbytes stand for, by quant_type."""


def unpack(rows: Tensor, bits: int, run: int = 1) -> Tensor:
    """Split each row of bytes into codes: the lowest bits of `run` bytes, then their next bits."""
    check_rank(rows, 1)
    if bits == 8:
        return rows
    if rows.dtype != UINT8:
        raise ModelError(f"packed codes must be bytes, not {rows.dtype}")
    *outer, length = rows.shape
    if run == 1 and isinstance(rows, Constant) and length % UINT32.itemsize == 0:
        rows = _as_words(rows)
    shifts = constant(np.arange(0, 8 * rows.dtype.itemsize, bits)[:, None], rows.dtype)
    codes = apply("shift_right", reshape(rows, [*outer, rows.shape[-1] // run, 1, run]), shifts)
    return reshape(cast(codes & (1 << bits) - 1, UINT8), [*outer, length * 8 // bits])


def unpack_padded(rows: Tensor, bits: int, count: Size) -> Tensor:
    """The `count` codes of each row, which is padded to whole bytes."""
    codes = unpack(rows, bits)
    if codes.shape[-1] < count:
        raise ModelError(f"the rows of {list(rows.shape)} do not hold {count} codes of {bits} bits")
    return narrow(codes, -1, 0, count)


def _as_words(rows: Constant) -> Tensor:
    """One load then serves a whole vector of codes."""
    shape = (*rows.recipe.shape[:-1], rows.recipe.shape[-1] // UINT32.itemsize)
    return Constant(Recipe(digest("words", rows.key), shape, UINT32, "words", (), (rows.recipe,)))


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # allows a loss of accuracy, and demands none
    weight_prepacked: int = 0,
) -> Tensor:
    if bits not in (2, 4, 8) or weight_prepacked:
        raise UnsupportedError("the weights must have 2, 4 or 8 bits, in the portable layout")
    if block_size < 1 or block_size * bits % 8 or b.dtype != UINT8:
        raise ModelError("the weights must be bytes, in blocks of whole bytes")
    if not is_computed_in_float32(a.dtype):
        raise ModelError(f"the input must be float32 or a narrower float, not {a.dtype}")
    if b.is_empty:
        result = full((*a.shape[:-1], N), 0, a.dtype)
        return result if bias is None else result + bias
    weights = _dequantized(b, scales, zero_points, g_idx, (N, K), bits, block_size, a.dtype)
    result = linear(a, weights)
    return result if bias is None else result + bias


def _dequantized(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    dtype: DType,
) -> Tensor:
    N, K = shape
    blocks = ceil_div(K, block_size)

    def for_each_block(x: Tensor) -> Tensor:
        """With `g_idx`, each weight is a block."""
        x = reshape(x, [N, blocks])
        return x if g_idx is None else take(x, reshape(g_idx, [K]), 1)

    words = reshape(codes, [N, blocks * block_size * bits // 8])
    if isinstance(words, Constant) and words.shape[1] % UINT32.itemsize == 0:
        words = _as_words(words)
    zeros = full((), 1 << (bits - 1), dtype)
    if zero_points is not None:
        if zero_points.dtype == UINT8:
            zero_points = unpack_padded(reshape(zero_points, [N, -1]), bits, blocks)
        zeros = cast(for_each_block(zero_points), dtype)
    block = block_size if g_idx is None else 1
    return Dequantize(words, for_each_block(scales), zeros, bits, block, K)


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # concerns the gradient alone
) -> Tensor:
    """Blocks run through the flattened [N, K], and a byte's first code is its high half."""
    check_choice("quant_type", quant_type, (0, 1))
    if not transB:  # ONNX Runtime's CPU kernel transposes them all the same
        raise UnsupportedError("transB=0 is not supported")
    check_least(1, K=K, N=N, block_size=block_size)
    count = N * K
    if b.dtype != UINT8 or b.size != ceil_div(count, 2):
        raise ModelError(f"{b.dtype} {list(b.shape)} is not {N} by {K} codes in blocks")
    pairs = reshape(unpack(reshape(b, [b.size]), 4), [b.size, 2])
    codes = narrow(reshape(narrow(pairs, 1, 1, 2, -1), [2 * b.size]), 0, 0, count)
    levels = take(constant(_BNB_LEVELS[quant_type], FLOAT32), codes, 0)
    scales = spread(reshape(cast(absmax, FLOAT32), [absmax.size]), codes, 0, block_size)
    weights = reshape(cast(levels * scales, a.dtype), [N, K])
    return matmul(a, transpose(weights, [1, 0]))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    check_least(1, block_size=block_size)
    if bits not in (2, 4, 8):
        raise UnsupportedError("the data must have 2, 4 or 8 bits")
    is_bytes = not isinstance(data, FourBit)
    if is_bytes and data.dtype != UINT8:
        raise UnsupportedError(
            "the data must be 4-bit constants, or bytes of 2-, 4- or 8-bit codes"
        )
    if indices.dtype not in (INT32, INT64) or scales.rank != data.rank:
        raise ModelError("needs int32 or int64 indices, and scales of the data's rank")
    codes = unpack(data, bits) if is_bytes else data
    axis, blocked = normal_axis(gather_axis, codes.rank), normal_axis(quantize_axis, codes.rank)
    blocks = replaced(codes.shape, blocked, ceil_div(codes.shape[blocked], block_size))
    # Unlike in Gather, an index out of range gives zeros.
    inside = (indices >= -codes.shape[axis]) & (indices < codes.shape[axis])
    indices = where(inside, indices, 0)

    def picked(parameter: Tensor) -> Tensor:
        each = expand(spread(expand(parameter, blocks), codes, blocked, block_size), codes.shape)
        return cast(take(each, indices, axis), FLOAT32)

    is_by_rows = (codes.rank, axis, blocked) == (2, 0, 1) and scales.shape == blocks
    is_whole = is_by_rows and codes.shape[1] % block_size == 0 and block_size * bits % 8 == 0
    if isinstance(data, Constant) and is_whole and is_computed_in_float32(scales.dtype):
        # As MatMulNBits has its weights, so that an embedding which is tied to them is stored once.
        shape = int(codes.shape[0]), int(codes.shape[1])
        table = _dequantized(data, scales, zero_points, None, shape, bits, block_size, scales.dtype)
        real = take(table, indices, axis)
    else:
        zero: Tensor | int = 1 << (bits - 1) if is_bytes else 0
        if zero_points is not None:
            zero = picked(
                unpack_padded(zero_points, bits, scales.shape[-1]) if is_bytes else zero_points
            )
        real = (cast(take(codes, indices, axis), FLOAT32) - zero) * picked(scales)
    inside = reshape(inside, [*inside.shape, *[1] * (codes.rank - axis - 1)])
    return cast(where(inside, real, 0), scales.dtype)
