"""The com.microsoft operators that ONNX Runtime's quantisers leave in a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import concat, move_axis, normal_axis, reshape
from onnx2gpu.graph.reduction import mean, softmax
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant
from onnx2gpu.importer.operators.activations import leaky_relu
from onnx2gpu.importer.operators.arguments import check_rank, scalar
from onnx2gpu.importer.operators.arithmetic import select
from onnx2gpu.importer.operators.contrib import embed_layer_normalization
from onnx2gpu.importer.operators.contrib_attention import attend_to_projection
from onnx2gpu.importer.operators.pooling import average_pool
from onnx2gpu.importer.operators.quantization import (
    centered,
    dequantize,
    dynamic_quantize,
    for_columns,
    matmul_integer,
    quantize,
    requantized,
)
from onnx2gpu.importer.operators.recurrent import Layer, lstm
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError


def _through(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    """Apply a function to the real values, and quantise its result to the type of `x`."""
    zero_point = constant(0, x.dtype) if y_zero_point is None else y_zero_point
    return quantize(function(dequantize(x, x_scale, x_zero_point)), y_scale, zero_point)


def _binary(
    function: str,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    scale: Tensor,
    zero_point: Tensor | None = None,
) -> Tensor:
    combine = partial(apply, function, dequantize(a, a_scale, a_zero_point))
    return _through(combine, b, b_scale, b_zero_point, scale, zero_point)


operator("com.microsoft.QLinearAdd")(partial(_binary, "add"))
operator("com.microsoft.QLinearMul")(partial(_binary, "mul"))
operator("com.microsoft.QLinearSigmoid")(partial(_through, partial(apply, "sigmoid")))


@operator("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _through(
        partial(leaky_relu, alpha=alpha), x, x_scale, x_zero_point, y_scale, y_zero_point
    )


@operator("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    axis: int = -1,
    opset: int,
) -> Tensor:
    """Here `opset` is an attribute: that of the Softmax which was quantised."""
    axes = [axis] if opset >= 13 else range(normal_axis(axis, x.rank), x.rank)
    return _through(partial(softmax, axes=axes), x, x_scale, x_zero_point, y_scale, y_zero_point)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None,
    scale: Tensor,
    zero_point: Tensor | None = None,
) -> Tensor:
    choose = partial(select, condition, dequantize(x, x_scale, x_zero_point))
    return _through(choose, y, y_scale, y_zero_point, scale, zero_point)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    channels_last: int = 0,
) -> Tensor:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _through(partial(mean, axes=axes), x, x_scale, x_zero_point, y_scale, y_zero_point)


@operator("com.microsoft.QLinearAveragePool", like=average_pool)
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Tensor:
    channels = -1 if channels_last else 1
    pooled = _through(
        partial(average_pool, **window),
        move_axis(x, channels, 1),
        x_scale,
        x_zero_point,
        y_scale,
        y_zero_point,
    )
    return move_axis(pooled, 1, channels)


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Tensor, zero_point: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError("each tensor must come with a scale and a zero point")
    parts = [dequantize(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize(concat(parts, axis), scale, zero_point)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = move_axis(a, 0, 1) if transA else a, move_axis(b, 0, 1) if transB else b
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    sums = sums if c is None else sums + c
    step = alpha * scalar(a_scale) * for_columns(b_scale, b)
    if y_scale is None or y_zero_point is None:
        return cast(sums, FLOAT32) * step
    return requantized(sums, step, y_scale, y_zero_point)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    step = cast(a_scale, FLOAT32) * cast(for_columns(b_scale, b), FLOAT32)
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    result = cast(cast(sums, FLOAT32) * step, a_scale.dtype)
    return result if bias is None else result + bias


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@operator("com.microsoft.QAttention", like=attend_to_projection)
def qattention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    grids = x_scale, w_scale, x_zero_point, w_zero_point
    projected = matmul_integer_to_float(x, weights, *grids, bias)
    return attend_to_projection(projected, mask_index, past, None, **attributes)


@operator("com.microsoft.QEmbedLayerNormalization")
def qembed_layer_normalization(
    input_ids: Tensor, segment_ids: Tensor | None, *operands: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """Three tables, gamma and beta come first, then the mask, their scales and zero points."""
    if len(operands) != 16:
        raise ModelError(f"it has {2 + len(operands)} inputs, but must have 18")
    codes, mask, scales, zero_points = operands[:5], operands[5], operands[6:11], operands[11:]
    present = [x is not None for x in codes]
    if not all(present[:2] + present[3:]) or present != [x is not None for x in scales]:
        raise ModelError("only the segments' table may be left out, and each needs a scale")
    real: list[Any] = [
        None if x is None else dequantize(x, scale, zero_point)
        for x, scale, zero_point in zip(codes, scales, zero_points, strict=True)
    ]
    return embed_layer_normalization(input_ids, segment_ids, *[*real, mask], epsilon=epsilon)


@operator("com.microsoft.DynamicQuantizeLSTM", like=Layer)
def dynamic_quantize_lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Activations stay floats, while ONNX Runtime rounds them to 8 bits at every step."""

    def real(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        check_rank(codes, 3)
        rows = [codes.shape[0], -1, 1]
        steps = centered(move_axis(codes, 1, 2), reshape(zero_point, rows), FLOAT32)
        return steps * reshape(scale, rows)

    others = bias, lengths, hidden, cell, peepholes
    weights = real(weights, w_scale, w_zero_point)
    recurrence = real(recurrence, r_scale, r_zero_point)
    return lstm(x, weights, recurrence, *others, input_forget=input_forget, **attributes)
