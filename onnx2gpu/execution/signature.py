"""A segment's arguments: what it assumed of them, and how they become its symbols."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.sizes import Scope, Size, hint, product
from onnx2gpu.graph.tensor import Input, Tensor, constant
from onnx2gpu.importer.tracer import Traced
from onnx2gpu_runtime.arrays import DeviceArray
from onnx2gpu_runtime.plan import Array

Data: TypeAlias = Array | DeviceArray
Value: TypeAlias = "Data | Tensor | list[Value] | None"
"""Between segments. A `Tensor` is a constant, which each segment folds in as it likes."""

VOLUME_STEP = 4
"""Tiles are chosen for the first shape, and kept while the input is within this factor."""


@dataclass
class Habits:
    """What is known of how values change between calls. Guards make up for any mistake."""

    open_axes: dict[str, dict[int, object] | None] = field(default_factory=dict)
    """For a value, its axes that change, or None if all may. Equal labels hint at equal lengths."""
    first_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def note(self, name: str, axes: Mapping[int, object]) -> None:
        if (known := self.open_axes.setdefault(name, {})) is not None:
            known.update(axes)

    def label(self, name: str, shape: tuple[int, ...], axis: int) -> object | None:
        """None for an axis that is taken to be fixed, until it is seen to change."""
        axes = self.open_axes.setdefault(name, {})
        first = self.first_shapes.setdefault(name, shape)
        if axes is None or len(first) != len(shape):
            return name, axis
        if first[axis] != shape[axis]:
            axes.setdefault(axis, (name, axis))
        return axes.get(axis)


class Signature:
    """Turns values into tensors as a trace asks for them."""

    def __init__(self, values: Mapping[str, Value], habits: Habits, pinned: frozenset[str]) -> None:
        self.scope = Scope()
        self.names: list[str] = []
        self.pinned = pinned
        """The values whose elements are symbols too, so that the host can compute with them."""
        self.inputs: dict[Tensor, tuple[str, int]] = {}
        """The name that each comes from, and its place among the arrays of all the values."""
        self._values, self._habits = values, habits
        self._tensors: dict[str, Traced] = {}
        self._lengths: dict[tuple[object, int], Size] = {}
        self._arrays = 0

    def __getitem__(self, name: str) -> Traced:
        if name not in self._tensors:
            self._tensors[name] = self._traced(name, self._values[name])
            self.names.append(name)
        return self._tensors[name]

    def seal(self) -> None:
        """Guard the size of the input, and let go of the values, once tracing is over."""
        volume = product(self._lengths.values())
        least = VOLUME_STEP ** ((hint(volume).bit_length() - 1) // (VOLUME_STEP.bit_length() - 1))
        assert least <= volume < least * VOLUME_STEP
        self.structure = self.describe([self._values[name] for name in self.names])[0]
        self._values = {}

    def describe(self, values: Sequence[Value]) -> tuple[list[object], list[Any]]:
        """What must be the same as it was when tracing, and the values of the symbols."""
        structure: list[object] = []
        numbers: list[Any] = []
        for name, value in zip(self.names, values, strict=True):
            for part in walk(value):
                if isinstance(part, np.ndarray | DeviceArray):
                    structure.append((part.dtype, part.shape if name in self.pinned else part.ndim))
                    numbers += _numbers(part) if name in self.pinned else part.shape
                else:
                    structure.append(len(part) if isinstance(part, list) else identity(part))
        return structure, numbers

    def _traced(self, name: str, value: Value) -> Traced:
        if isinstance(value, list):
            return [self._traced(name, item) for item in value]
        if not isinstance(value, np.ndarray | DeviceArray):
            return value
        self._arrays += 1
        if name in self.pinned:
            symbols = np.empty(value.size, object)
            symbols[:] = [self.scope.symbol(number) for number in _numbers(value)]
            return constant(symbols.reshape(value.shape), value.dtype)
        shape = [self._length(name, value.shape, axis) for axis in range(value.ndim)]
        tensor = Input(shape, value.dtype)
        self.inputs[tensor] = name, self._arrays - 1
        return tensor

    def _length(self, name: str, shape: tuple[int, ...], axis: int) -> Size:
        symbol = self.scope.symbol(shape[axis], least=0)
        label = self._habits.label(name, shape, axis)
        if label is None or symbol < 1:
            return int(symbol)
        length = self._lengths.setdefault((label, shape[axis]), symbol)
        assert symbol == length
        return length


def walk(value: Any) -> Iterator[Any]:
    """A value, and then all that is in it if it is a list."""
    yield value
    if isinstance(value, list):
        for item in value:
            yield from walk(item)


def identity(constant: Tensor | None) -> object:
    return getattr(constant, "key", constant)


def on_host(data: Data) -> Array:
    return data.numpy() if isinstance(data, DeviceArray) else data


def _numbers(data: Data) -> list[Any]:
    array = on_host(data).ravel()
    if is_float(array.dtype):
        return array.astype(np.float64).tolist()  # type: ignore[no-any-return]
    return list(map(int, array))
