"""Constants that pass from one segment to another, described as plain data.

Quantised weights stay so until the product that reads them, in whichever segment that is.
"""

from dataclasses import dataclass
from typing import TypeAlias

from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import DType
from onnx2gpu.graph.folding import Recipe
from onnx2gpu.graph.tensor import Constant, Elementwise, Tensor, ancestry
from onnx2gpu.importer.constants import FourBit


@dataclass(frozen=True, eq=False)
class Step:
    """An `Elementwise` node, or a `FourBit` one if it has no function."""

    function: str | None
    shape: tuple[int, ...]
    dtype: DType
    inputs: tuple[int, ...]
    """Numbers of earlier entries."""
    origin: str


Description: TypeAlias = tuple[Recipe | Step, ...]
"""Inputs first. The last entry is the tensor itself."""


def is_lazy_weight(x: Tensor) -> bool:
    return x.is_fixed and all(
        isinstance(y, Constant | Elementwise) and all(isinstance(n, int) for n in y.shape)
        for y in _nodes(x)
    )


def describe(x: Tensor) -> Description:
    """Of a constant or a lazy weight."""
    entries: list[Recipe | Step] = []
    numbers: dict[Tensor, int] = {}
    for y in _nodes(x):
        shape = tuple(map(int, y.shape))
        if isinstance(y, Constant):
            entries.append(y.recipe)
        elif isinstance(y, FourBit):
            entries += y.pairs, Step(None, shape, y.dtype, (len(entries),), y.origin)
        else:
            assert isinstance(y, Elementwise)
            inputs = tuple(numbers[z] for z in y.inputs)
            entries.append(Step(y.function, shape, y.dtype, inputs, y.origin))
        numbers[y] = len(entries) - 1
    return tuple(entries)


def rebuild(description: Description) -> Tensor:
    tensors: list[Tensor] = []
    for entry in description:
        if isinstance(entry, Recipe):
            tensors.append(Constant(entry))
            continue
        inputs = [tensors[number] for number in entry.inputs]
        if entry.function:
            tensors.append(Elementwise(entry.function, entry.shape, entry.dtype, *inputs))
        else:
            assert isinstance(inputs[0], Constant)
            tensors.append(FourBit(inputs[0], entry.shape, signed=entry.dtype.kind == "i"))
        tensors[-1].origin = entry.origin
    return tensors[-1]


def key_of(x: Tensor) -> str:
    """Equal keys mean equal contents, in every process."""
    if isinstance(x, Constant):
        return x.key
    return digest([y.key if isinstance(y, Recipe) else y for y in describe(x)])


def _nodes(x: Tensor) -> list[Tensor]:
    return [x] if isinstance(x, FourBit) else ancestry([x], lambda y: isinstance(y, FourBit))
