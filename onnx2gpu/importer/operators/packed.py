"""Weights whose codes are packed into bytes. They stay packed until a kernel loads them."""

import numpy as np

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import UINT8
from onnx2gpu.graph.movement import narrow, reshape, take, transpose, unsqueeze
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, full
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError


def unpack(rows: Tensor, bits: int, run: int = 1) -> Tensor:
    """Split each row of bytes into codes: the lowest bits of `run` bytes, then their next bits."""
    if bits == 8:
        return rows
    count, length = rows.shape
    shifts = constant(np.arange(0, 8, bits)[:, None], UINT8)
    codes = apply("shift_right", reshape(rows, [count, length // run, 1, run]), shifts)
    return reshape(codes & (1 << bits) - 1, [count, length * 8 // bits])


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
    if block_size < 1 or b.dtype != UINT8:
        raise ModelError("the weights must be bytes, in blocks of a positive size")
    if b.is_empty:
        result = full((*a.shape[:-1], N), 0, a.dtype)
        return result if bias is None else result + bias
    blocks = ceil_div(K, block_size)

    def for_each_weight(x: Tensor) -> Tensor:
        x = reshape(x, [N, blocks])
        return unsqueeze(x, -1) if g_idx is None else take(x, reshape(g_idx, [K]), 1)

    codes = unpack(reshape(b, [N, blocks * block_size * bits // 8]), bits)
    codes = reshape(codes, [N, blocks, block_size]) if g_idx is None else narrow(codes, 1, 0, K)
    zero: Tensor | int = 1 << (bits - 1)
    if zero_points is not None:
        if zero_points.dtype == UINT8:
            zero_points = narrow(unpack(reshape(zero_points, [N, -1]), bits), 1, 0, blocks)
        zero = cast(for_each_weight(zero_points), a.dtype)
    weights = (cast(codes, a.dtype) - zero) * for_each_weight(scales)
    result = matmul(a, transpose(narrow(reshape(weights, [N, -1]), 1, 0, K), [1, 0]))
    return result if bias is None else result + bias
