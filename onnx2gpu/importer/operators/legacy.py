"""Experimental operators that ONNX has dropped, and that models of opsets 7 to 9 still contain."""

from collections.abc import Sequence

from onnx2gpu.graph.movement import narrow
from onnx2gpu.graph.tensor import Tensor, constant
from onnx2gpu.importer.operators.arguments import check_rank, per_channel
from onnx2gpu.importer.operators.movement import slice_by_inputs
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

operator("DynamicSlice")(slice_by_inputs)


@operator("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@operator("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    check_rank(x, 2)
    return x * scale + per_channel(constant(list(bias), x.dtype), x) if bias else x * scale


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale`, if given, is the height and width to keep."""
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError("border must have four numbers, and scale two")
    check_rank(x, 4)
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    if min(*border, height, width) < 0 or top + height > x.shape[2] or left + width > x.shape[3]:
        raise ModelError(f"the crop does not lie within {list(x.shape)}")
    return narrow(narrow(x, 2, top, height), 3, left, width)
