"""Normalisations. Statistics are taken in float32 at least, whatever `stash_type` allows."""

from collections.abc import Sequence

from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import normal_axis, pad, reindex, replaced, reshape, squeeze
from onnx2gpu.graph.reduction import mean, reduce, standardize
from onnx2gpu.graph.tensor import Tensor, apply, cast, equal, where
from onnx2gpu.importer.operators.arguments import (
    check_least,
    check_rank,
    element_type,
    per_channel,
    widened,
)
from onnx2gpu.importer.operators.reductions import lp_norm
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_FLOAT_CODES = (1, 10, 11, 16)
"""ONNX's numbers for float32, float16, float64 and bfloat16."""


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    """Keeps the type of `x`."""
    scaled = x * cast(scale, x.dtype)
    return scaled if shift is None else scaled + cast(shift, x.dtype)


def _axes_from(axis: int, x: Tensor) -> range:
    return range(normal_axis(axis, x.rank), x.rank)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    centre = mean(x, axes)
    deviations = x - centre
    return centre, mean(deviations * deviations, axes)


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
) -> tuple[Tensor, ...]:
    wide = widened(x if x.rank > 1 else reshape(x, [x.size, 1]))

    def aligned(values: Tensor) -> Tensor:
        values = cast(values, wide.dtype)
        return per_channel(values, wide) if spatial else reshape(values, wide.shape[1:])

    def updated(running: Tensor, current: Tensor) -> Tensor:
        blend = aligned(running) * momentum + current * (1 - momentum)
        return cast(reshape(blend, running.shape), running.dtype)

    if training_mode or output_count > 1:
        centre, variance = _moments(wide, [0, *range(2, wide.rank)] if spatial else [0])
        statistics = [updated(running_mean, centre), updated(running_variance, variance)]
        statistics += [cast(reshape(s, scale.shape), x.dtype) for s in (centre, variance)]
    else:
        centre, variance, statistics = aligned(running_mean), aligned(running_variance), []
    factor = aligned(scale) / apply("sqrt", variance + epsilon)
    result = scale_and_shift(wide, factor, aligned(bias) - centre * factor)
    return reshape(cast(result, x.dtype), x.shape), *statistics


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    check_rank(x, 2)
    normal, _, _ = standardize(widened(x), range(2, x.rank), epsilon)
    return cast(scale_and_shift(normal, per_channel(scale, x), per_channel(bias, x)), x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    check_least(1, num_groups=num_groups)
    check_rank(x, 2)
    if x.shape[1] % num_groups:
        raise ModelError(f"{x.shape[1]} channels do not form {num_groups} groups")
    groups = reshape(x, [x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]])
    normal, _, _ = standardize(widened(groups), range(2, groups.rank), epsilon)
    # Opset 18 has a scale and a bias for each group, and later ones for each channel.
    shape = [num_groups, -1, *[1] * (x.rank - 2)]
    result = scale_and_shift(normal, reshape(scale, shape), reshape(bias, shape))
    return reshape(cast(result, x.dtype), x.shape)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    normal, *statistics = standardize(widened(x), _axes_from(axis, x), epsilon)
    result = cast(scale_and_shift(normal, scale, bias), x.dtype)
    # ONNX Runtime ignores `stash_type`, and so opens models in which it names no type.
    stashed = element_type(stash_type) if stash_type in _FLOAT_CODES else FLOAT32
    return result, *(cast(statistic, stashed) for statistic in statistics)


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return divided_by_rms(x, scale, axis, epsilon)[0]


def divided_by_rms(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the scaled result, and 1 over the root mean square."""
    wide = widened(x)
    inverse = 1 / apply("sqrt", mean(wide * wide, _axes_from(axis, x)) + epsilon)
    return cast(scale_and_shift(wide * inverse, scale), scale.dtype), inverse


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide = widened(x)
    centre, variance = _moments(wide, axes or range(x.rank))
    return cast((wide - centre) / (apply("sqrt", variance) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = lp_norm(x, p, lambda powers: reduce("add", powers, [axis]))
    return cast(where(equal(norm, 0), 0, widened(x) / norm), x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    check_least(1, size=size)
    check_rank(x, 2)
    wide, spatial = widened(x), [0] * (x.rank - 2)
    padded = pad(wide, [(size - 1) // 2, *spatial], [size // 2, *spatial])
    nearby = reindex(padded, [*x.shape, size], lambda p: replaced(p[:-1], 1, p[1] + p[-1]))
    energy = squeeze(reduce("add", nearby * nearby, [-1]), -1)
    return cast(wide * apply("pow", energy * (alpha / size) + bias, -beta), x.dtype)
