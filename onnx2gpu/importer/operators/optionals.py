"""Optionals. An empty one is None, and any other is its value."""

from typing import TypeVar

from onnx2gpu.graph.dtypes import BOOL
from onnx2gpu.graph.tensor import Tensor, constant
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

T = TypeVar("T")


@operator("Optional", takes_containers=True)
def optional(value: T | None = None, *, type: str = "") -> T | None:
    return value


@operator("OptionalHasElement", takes_containers=True)
def has_element(value: object = None) -> Tensor:
    return constant(value is not None, BOOL)


@operator("OptionalGetElement", takes_containers=True)
def get_element(value: T | None) -> T:
    if value is None:
        raise ModelError("the optional is empty")
    return value
