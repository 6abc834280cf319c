"""Operators as they were before opset 7, where that differs from what they are since."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx2gpu.graph.dtypes import INT64
from onnx2gpu.graph.host import read_ints, read_sizes
from onnx2gpu.graph.movement import normal_axis, replaced, reshape
from onnx2gpu.graph.tensor import Tensor, cast, constant
from onnx2gpu.importer.operators import (
    activations,
    arithmetic,
    convolution,
    movement,
    normalization,
    resize,
    shapes,
)
from onnx2gpu.importer.operators.arguments import element_code, per_channel, scalar
from onnx2gpu.importer.registry import OPERATORS, operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError


def _aligned(
    function: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    *,
    broadcast: int = 0,
    axis: int = -1,
) -> Tensor:
    """The axes of `b` are those of `a` from `axis` on. By default they are its last, as now."""
    if broadcast and axis != -1 and b.size != 1:
        trailing = a.rank - normal_axis(axis, a.rank) - b.rank
        if trailing < 0:
            raise ModelError(f"{list(b.shape)} does not fit {list(a.shape)} from axis {axis} on")
        b = reshape(b, [*b.shape, *[1] * trailing])
    return function(a, b)


for _name in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"):
    operator(_name, before=7)(partial(_aligned, OPERATORS[_name][-1].function))


@operator("PRelu", before=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    """A vector has a slope for each channel, where now it would follow the last axis."""
    if slope.rank == 1 and x.rank > 1 and slope.shape[0] == x.shape[1]:
        slope = per_channel(slope, x)
    return activations.parametric_relu(x, slope)


@operator("Gemm", before=7, like=convolution.gemm)
def gemm(a: Tensor, b: Tensor, c: Tensor, *, broadcast: int = 0, **attributes: Any) -> Tensor:
    return convolution.gemm(a, b, c, **attributes)


# `is_test` is 0 by default, but models that leave it out are meant for inference all the same.
@operator("BatchNormalization", before=7, like=normalization.batch_normalization)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    is_test: int | None = None,
    output_count: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    if is_test == 0 and output_count == 1:
        raise UnsupportedError("is_test=0 means training, but it has the one output of inference")
    results = normalization.batch_normalization(
        x, scale, bias, mean, variance, output_count=1 if is_test else output_count, **attributes
    )
    return (results[0], mean, variance, mean, variance) if is_test else results


@operator("Dropout", before=7)
def dropout(
    x: Tensor, *, is_test: int = 1, ratio: float = 0.5, opset: int
) -> tuple[Tensor, Tensor]:
    if not is_test and ratio:
        raise UnsupportedError("Dropout in training mode is not supported")
    return arithmetic.dropout_by_attributes(x, opset=opset)


@operator("Upsample", before=7)
def upsample(
    x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    scales = 1, 1, height_scale, width_scale
    return resize.upsample(x, scales=scales, mode=mode.removeprefix("bi"))


@operator("Cast", before=6)
def cast_to(x: Tensor, *, to: str) -> Tensor:
    return arithmetic.cast_to(x, to=element_code(to))


@operator("Selu", before=6)
def selu(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return activations.selu(x, alpha=alpha, gamma=gamma)


@operator("Tile", before=6)
def tile(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    """The schema gives the count and the axis the type of `x`, so they may be floats."""
    (count,), (along,) = (
        read_sizes(cast(scalar(tiles), INT64)),
        read_ints(cast(scalar(axis), INT64)),
    )
    return movement.tile(x, constant(replaced([1] * x.rank, normal_axis(along, x.rank), count)))


@operator("Reshape", before=5)
def reshape_to(x: Tensor, *, shape: Sequence[int] = ()) -> Tensor:
    return shapes.reshape(x, constant(list(shape)))


@operator("Concat", before=4)
def concat(first: Tensor, *others: Tensor, axis: int = 1) -> Tensor:
    return movement.concat(first, *others, axis=axis)


@operator("Pad", before=2)
def pad(
    x: Tensor, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return movement.pad_by_attributes(x, pads=paddings, mode=mode, value=value)


@operator("Split", before=2, like=movement.split_by_attributes)
def split(x: Tensor, lengths: Tensor | None = None, **attributes: Any) -> tuple[Tensor, ...]:
    if lengths is not None:
        attributes["split"] = read_sizes(cast(lengths, INT64))
    return movement.split_by_attributes(x, **attributes)
