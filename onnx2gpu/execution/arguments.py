"""Turns the values that a segment reads into tensors and symbols, while it is traced."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnx2gpu.execution.signature import ARRAYS, Signature, form_of, numbers_of
from onnx2gpu.execution.values import SharedList, Value
from onnx2gpu.graph.host import KnownInput
from onnx2gpu.graph.sizes import Scope, Size, hint, product, require
from onnx2gpu.graph.tensor import Input, Tensor, constant
from onnx2gpu.importer.tracer import Opaque, Traced
from onnx2gpu.model import Model

MAX_PINNED = 8
"""The most elements to pin by choice, and to give to kernels as push constants."""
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


class Arguments:
    """Turns values into tensors as a trace asks for them."""

    def __init__(self, values: Mapping[str, Value], habits: Habits, pinned: frozenset[str]) -> None:
        self.scope = Scope()
        self.names: list[str] = []
        """Those of the arguments."""
        self.pinned = pinned
        """The values whose elements are symbols too, so that the host can compute with them."""
        self.places: dict[Tensor | Opaque, int] = {}
        """Which argument each `Input` and each sequence is."""
        self._values, self._habits = values, habits
        self._tensors: dict[str, Traced] = {}
        self._lengths: dict[tuple[object, int], Size] = {}
        self._forms: list[object] = []

    def __getitem__(self, name: str) -> Traced:
        if name not in self._tensors:
            traced = self._tensors[name] = self._traced(name, self._values[name])
            if isinstance(traced, Input | Opaque):
                self.places[traced] = len(self.names)
            self.names.append(name)
            self._forms.append(form_of(self._values[name], name in self.pinned))
        return self._tensors[name]

    def seal(self, guard_volume: bool, is_first: bool) -> None:
        """Let go of the values once tracing is over, and keep the plan to inputs of their size."""
        self._values = {}
        if guard_volume:
            volume, least = self._volume(is_first), 1
            while least * VOLUME_STEP <= hint(volume):
                least *= VOLUME_STEP
            require(least <= volume < least * VOLUME_STEP)
            spread = (least * VOLUME_STEP**part for part in (0.2, 0.45, 0.7, 0.95))
            self.scope.scales = tuple(sample / hint(volume) for sample in spread)

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.names), tuple(self._forms), self.pinned)

    def _volume(self, is_first: bool) -> Size:
        """Later segments take a length in many guises, whose product would change too fast."""
        if is_first:
            return product(self._lengths.values())
        shapes = (x.shape for x in self.places if isinstance(x, Input))
        largest = max(shapes, key=lambda shape: hint(product(shape)), default=())
        return product(length for length in largest if not isinstance(length, int))

    def _traced(self, name: str, value: Value) -> Traced:
        if isinstance(value, list | SharedList):
            return Opaque()
        if not isinstance(value, ARRAYS):
            return value
        if name in self.pinned:
            symbols = np.empty(value.size, object)
            symbols[:] = [self.scope.symbol(number) for number in numbers_of(value)]
            formulas = constant(symbols.reshape(value.shape), value.dtype)
            return formulas if value.size <= MAX_PINNED else KnownInput(formulas)
        shape = [self._length(name, value.shape, axis) for axis in range(value.ndim)]
        return Input(shape, value.dtype)

    def _length(self, name: str, shape: tuple[int, ...], axis: int) -> Size:
        symbol = self.scope.symbol(shape[axis], least=0)
        label = self._habits.label(name, shape, axis)
        if label is None or symbol < 1:
            return int(symbol)
        length = self._lengths.setdefault((label, shape[axis]), symbol)
        require(symbol == length)
        return length


def declared_habits(model: Model) -> Habits:
    habits = Habits()
    for port in model.inputs:
        if port.shape is None or port.containers:
            habits.open_axes[port.name] = None
        else:
            open_axes = ((i, n) for i, n in enumerate(port.shape) if not isinstance(n, int))
            habits.note(port.name, {i: name or (port.name, i) for i, name in open_axes})
    return habits
