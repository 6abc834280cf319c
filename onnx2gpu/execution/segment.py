"""A traced and compiled run of nodes, as plain data. It serves every shape that its guards pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from onnx2gpu.codegen.executable import Executable
from onnx2gpu.execution.fixed import Description, rebuild
from onnx2gpu.execution.signature import Signature
from onnx2gpu.execution.values import Value
from onnx2gpu.graph.dtypes import DType
from onnx2gpu.graph.formulas import Formulas
from onnx2gpu.graph.tensor import Tensor

HostResult: TypeAlias = Callable[[Sequence[Value], Sequence[Any]], Value]
"""Makes a result from the arguments and the results of the formulas."""
Source: TypeAlias = "Output | HostResult"


@dataclass(frozen=True)
class Segment:
    signature: Signature
    formulas: Formulas
    """Its guards, and all sizes of its executable and its results."""
    executable: Executable
    input_places: tuple[int, ...]
    """Which argument each input of the executable is."""
    slices: dict[int, tuple[int, int]]
    """For the inputs that are slices of theirs, the places of their bounds among the formulas."""
    results: tuple[tuple[str, Source], ...]
    open_axes: dict[str, dict[int, object]]
    """Of its results, as `Habits` takes them."""
    end: int
    """The first node that is not included."""
    read_back: frozenset[str]
    """The results that the host needs next."""
    hands_over: bool
    """Whether the node at `end` is run by the host."""
    half: bool
    wide: frozenset[str]
    tuned: dict[str, str]
    """These three are the `Options` that it was compiled with."""


@dataclass(frozen=True)
class Output:
    """A result that the plan makes."""

    number: int


@dataclass(frozen=True)
class Argument:
    place: int | None
    """None for an empty optional."""

    def __call__(self, arguments: Sequence[Value], numbers: Any) -> Value:
        return None if self.place is None else arguments[self.place]


@dataclass(frozen=True)
class Fixed:
    description: Description

    @cached_property
    def tensor(self) -> Tensor:
        return rebuild(self.description)

    def __call__(self, arguments: Any, numbers: Any) -> Value:
        return self.tensor


@dataclass(frozen=True)
class Evaluated:
    """An array that formulas give whole, such as a shape or an empty one."""

    shape: tuple[int, ...]
    elements: tuple[int, ...]
    """Both are places among the results of the formulas."""
    dtype: DType

    def __call__(self, arguments: Any, numbers: Sequence[Any]) -> Value:
        elements = np.array([numbers[place] for place in self.elements], self.dtype)
        return elements.reshape([numbers[place] for place in self.shape])
