"""The com.microsoft operators that ONNX Runtime's optimiser leaves in diffusion models."""

from typing import Any

from onnx2gpu.graph.movement import move_axis, narrow, reshape
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.importer.operators.activations import gelu, swish
from onnx2gpu.importer.operators.arguments import check_least, check_rank
from onnx2gpu.importer.operators.convolution import conv
from onnx2gpu.importer.operators.normalization import group_normalization
from onnx2gpu.importer.registry import operator


@operator("com.microsoft.NhwcConv", like=conv)
def nhwc_conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    """The weights have their input channels last too."""
    return move_axis(conv(move_axis(x, -1, 1), move_axis(weights, -1, 1), bias, **window), 1, -1)


@operator("com.microsoft.GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    check_least(1, groups=groups)
    channels = -1 if channels_last else 1
    planes = move_axis(x, channels, 1)
    normal = group_normalization(planes, gamma, beta, num_groups=groups, epsilon=epsilon)
    return move_axis(swish(normal) if activation else normal, 1, channels)


@operator("com.microsoft.SkipGroupNorm", like=group_norm)
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    check_rank(x, 4)
    each_channel = [1, 1, -1] if channels_last else [-1, 1, 1]
    total = x + (reshape(skip, [skip.shape[0], *each_channel]) if skip.rank == 2 else skip)
    total = total if bias is None else total + reshape(bias, each_channel)
    return group_norm(total, gamma, beta, channels_last=channels_last, **attributes), total


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    check_rank(x, 1)
    total, half = x + bias, x.shape[-1] // 2
    return narrow(total, -1, 0, half) * gelu(narrow(total, -1, half, half))


@operator("com.microsoft.BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip
