"""Reading a tensor's values while the graph is built: axes, shapes, pads, scales."""

from typing import Any

import numpy as np

from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.formulas import double_bits
from onnx2gpu.graph.sizes import Call, Expr, Size
from onnx2gpu.graph.tensor import Constant, Input, Sizes, Tensor, elements
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array


class NotOnHost(Exception):
    """Asks the tracer to have a tensor computed and read back, and then to try again."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class KnownInput(Input):
    """An input that the host reads too, with too many elements to give a kernel as formulas."""

    def __init__(self, formulas: Tensor) -> None:
        super().__init__(formulas.shape, formulas.dtype)
        self.formulas = formulas


def read_sizes(x: Tensor) -> list[Size]:
    """The elements of an integer tensor, as formulas that stay right when the values change."""
    if is_float(x.dtype):
        raise ModelError(f"expected integers, not {x.dtype}")
    return [e if isinstance(e, Expr) else int(e) for e in _known(x).flat]


def read_ints(x: Tensor) -> list[int]:
    """The elements of an integer tensor. Other values will need another plan."""
    return [int(size) for size in read_sizes(x)]


def read_array(x: Tensor) -> Array:
    """The elements of any tensor. Other values will need another plan."""
    if isinstance(x, Constant):
        return x.load()
    values = [pinned(e) if isinstance(e, Expr) else e for e in _known(x).flat]
    return np.array(values, x.dtype).reshape([int(length) for length in x.shape])


def _known(x: Tensor) -> Array:
    if x.is_empty:
        return np.empty(0, object)
    if isinstance(x, KnownInput):
        return elements(x.formulas)
    if not isinstance(x, Constant | Sizes):
        raise NotOnHost(x)
    return elements(x)


def pinned(element: Expr) -> Any:
    """Guard on an element's value, which may be a float."""
    int(Call(double_bits, element).expr if isinstance(element.value, float) else element)
    return element.value
