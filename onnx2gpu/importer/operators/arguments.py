"""Checks and conversions that operators of every family apply to their arguments."""

from collections.abc import Iterable

from onnx2gpu.graph.dtypes import FLOAT32, FLOAT64, DType
from onnx2gpu.graph.host import NotOnHost
from onnx2gpu.graph.movement import normal_axis, reshape
from onnx2gpu.graph.tensor import Constant, Sizes, Tensor, cast
from onnx2gpu.model.elements import dtype_named
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_TYPE_NAMES = {
    **{1: "float32", 10: "float16", 11: "float64", 16: "bfloat16", 9: "bool"},
    **{3: "int8", 5: "int16", 6: "int32", 7: "int64"},
    **{2: "uint8", 4: "uint16", 12: "uint32", 13: "uint64"},
}


def element_type(code: int) -> DType:
    """The type that an attribute names by its number in ONNX's `TensorProto.DataType`."""
    if code not in _TYPE_NAMES:
        raise UnsupportedError(f"computing in the element type {code} is not supported")
    return dtype_named(_TYPE_NAMES[code])


def element_code(name: str) -> int:
    """The number of a type in `TensorProto.DataType`, such as "FLOAT"."""
    ours = {"FLOAT": "float32", "DOUBLE": "float64"}.get(name, name.lower())
    if ours not in _TYPE_NAMES.values():
        raise UnsupportedError(f"computing in the element type {name!r} is not supported")
    return next(code for code, known in _TYPE_NAMES.items() if known == ours)


def check_choice(attribute: str, value: object, choices: Iterable[object]) -> None:
    if value not in (allowed := list(choices)):
        raise ModelError(f"{attribute} is {value!r}, which is not one of {allowed}")


def check_least(least: int, **attributes: float) -> None:
    for name, value in attributes.items():
        if not value >= least:
            raise ModelError(f"{name} must be at least {least}, not {value}")


def check_rank(x: Tensor, least: int) -> None:
    if x.rank < least:
        raise ModelError(f"expected at least {least} axes, not the shape {list(x.shape)}")


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    if len(set(normal)) < len(normal):
        raise ModelError(f"the axes {normal} repeat")
    return normal


def scalar(x: Tensor) -> Tensor:
    """Exporters often give a scalar an axis of length 1."""
    return reshape(x, ())


def on_host(x: Tensor) -> Tensor:
    """Demand the values of `x` without a guard on them, so that arithmetic gives formulas."""
    if not isinstance(x, Constant | Sizes):
        raise NotOnHost(x)
    return x


def widened(x: Tensor) -> Tensor:
    """In float32 at least, for steps that would overflow or lose digits in a narrower type."""
    return x if x.dtype == FLOAT64 else cast(x, FLOAT32)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each channel so that it broadcasts to [batch, channels, ...]."""
    return reshape(values, [x.shape[1], *[1] * (x.rank - 2)])
