"""The fused operators that ONNX Runtime's optimiser leaves in a model."""

from collections.abc import Sequence
from typing import Any

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import iota, move_axis, squeeze, take
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.tensor import Tensor, cast, equal, full
from onnx2gpu.importer.operators.activations import gelu, swish
from onnx2gpu.importer.operators.arguments import check_choice, check_rank
from onnx2gpu.importer.operators.convolution import conv, gemm
from onnx2gpu.importer.operators.normalization import divided_by_rms, layer_normalization
from onnx2gpu.importer.registry import OPERATORS, operator

_ACTIVATIONS = (
    *("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Clip"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Softsign"),
    "",  # none
)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


def _activated(x: Tensor, name: str, parameters: dict[str, float]) -> Tensor:
    if not name:
        return x
    oldest = OPERATORS[name][-1]  # which takes its parameters as attributes
    attributes = {key: value for key, value in parameters.items() if key in oldest.attributes}
    result: Tensor = oldest.function(x, **attributes)
    return result


@operator("com.microsoft.FusedConv", like=conv)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    check_choice("activation", activation, _ACTIVATIONS)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    parameters = dict(zip(names, activation_params, strict=False))
    return _activated(_plus(conv(x, weights, bias, **window), residual), activation, parameters)


@operator("com.microsoft.FusedGemm", like=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    check_choice("activation", activation, _ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return _activated(gemm(a, b, c, **attributes), activation, parameters)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_is_inside: int, transposed: int) -> Tensor:
        x = move_axis(x, 0, -2) if batch_is_inside else x
        return move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    result = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else result * alpha


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    return divided_by_rms(x, scale, axis, epsilon)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x + skip, bias)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(x + skip, bias)
    result, inverse = divided_by_rms(total, gamma, -1, epsilon)
    return result, full(inverse.shape, 0, inverse.dtype), inverse, total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,  # a hint for shape inference
) -> tuple[Tensor, ...]:
    check_rank(input_ids, 2)
    positions = iota(input_ids.shape[1], INT32) if position_ids is None else position_ids
    total = take(word_embedding, input_ids, 0) + take(position_embedding, positions, 0)
    if segment_ids is not None and segment_embedding is not None:
        total = total + take(segment_embedding, segment_ids, 0)
    mask = full(input_ids.shape, 0, INT32) if mask is None else mask
    lengths = squeeze(reduce("add", cast(equal(mask, 1), INT32), [1]), 1)
    return layer_normalization(total, gamma, beta, epsilon=epsilon)[0], lengths, total
