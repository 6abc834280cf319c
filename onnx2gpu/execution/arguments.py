"""Turns the values that a segment reads into tensors and symbols, while it is traced."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnx2gpu.execution.caches import cache_axes, counters, written_inputs
from onnx2gpu.execution.signature import ARRAYS, Signature, form_of, numbers_of
from onnx2gpu.execution.values import SharedList, Value
from onnx2gpu.graph.caches import Cache
from onnx2gpu.graph.host import KnownInput
from onnx2gpu.graph.sizes import Scope, Size, hint, is_live, product, require
from onnx2gpu.graph.tensor import Input, Tensor, constant
from onnx2gpu.importer.tracer import Opaque, Traced
from onnx2gpu.model import Model

MAX_PINNED = 8
"""The most elements to pin by choice, and to give to kernels as push constants."""
VOLUME_STEP = 4
"""Tiles are chosen for the first shape, and kept while the input is within this factor."""
MAX_STEP_BATCH = 8
"""A decoder's step of one token gets a plan for each batch size up to this."""
_CACHED = object()
"""The label of every cache's length, which some exporters each give a name of its own."""


@dataclass
class Habits:
    """What is known of how values change between calls. Guards make up for any mistake."""

    open_axes: dict[str, dict[int, object] | None] = field(default_factory=dict)
    """For a value, its axes that change, or None if all may. Equal labels hint at equal lengths."""
    first_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    caches: dict[str, int] = field(default_factory=dict)
    """The inputs that calls append to, and their axes."""
    sequences: dict[str, int] = field(default_factory=dict)
    """In a model with caches, the other inputs and the axes that count their tokens."""
    counters: set[str] = field(default_factory=set)
    """Small inputs whose elements are lengths that grow in each call."""

    @property
    def is_decoder(self) -> bool:
        return bool(self.caches or self.sequences)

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
        self._cached, self._new = self._shortest(habits.caches), self._shortest(habits.sequences)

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
            # Today's size counts twice, since it is the likeliest to come again.
            self.scope.scales = (1.0, 1.0, *(sample / hint(volume) for sample in spread))

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.names), tuple(self._forms), self.pinned)

    def _volume(self, is_first: bool) -> Size:
        """Later segments take a length in many guises, whose product would change too fast."""
        if is_first:
            return product(length for length in self._lengths.values() if not is_live(length))
        shapes = (x.shape for x in self.places if isinstance(x, Input))
        largest = max(shapes, key=lambda shape: hint(product(shape)), default=())
        return product(
            length for length in largest if not isinstance(length, int) and not is_live(length)
        )

    def _traced(self, name: str, value: Value) -> Traced:
        if isinstance(value, list | SharedList):
            return Opaque()
        if not isinstance(value, ARRAYS):
            return value
        if name in self.pinned:
            symbols = np.empty(value.size, object)
            grows = name in self._habits.counters
            symbols[:] = [self.scope.symbol(x, is_live=grows) for x in numbers_of(value)]
            formulas = constant(symbols.reshape(value.shape), value.dtype)
            return formulas if value.size <= MAX_PINNED else KnownInput(formulas)
        whole = self._whole_sequence(name, value.shape)
        shape = [self._length(name, value.shape, axis, whole) for axis in range(value.ndim)]
        if name in self._habits.caches:
            return Cache(shape, value.dtype, self._habits.caches[name])
        return Input(shape, value.dtype)

    def _length(self, name: str, shape: tuple[int, ...], axis: int, whole: Size | None) -> Size:
        is_cached = self._habits.caches.get(name) == axis
        grows = is_cached or (whole is None and self._is_mask_length(name, shape, axis))
        symbol = self.scope.symbol(shape[axis], least=0, is_live=grows)
        if whole is not None and axis == self._habits.sequences[name]:
            require(symbol == whole)
            return whole
        if name in self._habits.caches and axis and not is_cached:
            return int(symbol)  # Some exporters leave even the width of a head open.
        label = _CACHED if is_cached else self._habits.label(name, shape, axis)
        if label is None or symbol < 1 or (not grows and self._is_fixed_in_a_step(shape[axis])):
            return int(symbol)
        length = self._lengths.setdefault((label, shape[axis]), symbol)
        require(symbol == length)
        return length

    def _is_mask_length(self, name: str, shape: tuple[int, ...], axis: int) -> bool:
        """Beside a cache of fixed size, it is the mask that grows."""
        is_by_token = len(shape) == 2 and self._habits.sequences.get(name) == axis
        return is_by_token and self._new is not None and shape[axis] > self._new[1]

    def _is_fixed_in_a_step(self, length: int) -> bool:
        """A decoder spends its time on single tokens, for which kernels need their rows fixed."""
        is_step = self._new is not None and self._new[1] == 1
        return self._habits.is_decoder and length <= (MAX_STEP_BATCH if is_step else 1)

    def _whole_sequence(self, name: str, shape: tuple[int, ...]) -> Size | None:
        """The cached and the new tokens together, if an input is as long, as a mask is."""
        habits = self._habits
        if name not in habits.sequences:
            return None
        cached, new = self._cached, self._new
        if (
            not (cached and new)
            or new[0] == name
            or new[0] in self.pinned
            or cached[0] in self.pinned
        ):
            return None
        if shape[habits.sequences[name]] != cached[1] + new[1]:
            return None
        cache, tokens = self[cached[0]], self[new[0]]
        assert isinstance(cache, Tensor) and isinstance(tokens, Tensor)
        return cache.shape[habits.caches[cached[0]]] + tokens.shape[habits.sequences[new[0]]]

    def _shortest(self, axes: Mapping[str, int]) -> tuple[str, int] | None:
        """The first of some inputs with the least length along its axis, and that length."""
        arrays = ((name, self._values.get(name), axis) for name, axis in axes.items())
        lengths = [(name, x.shape[axis]) for name, x, axis in arrays if isinstance(x, ARRAYS)]
        return min(lengths, key=lambda item: item[1], default=None)


def declared_habits(model: Model) -> Habits:
    habits = Habits(caches=cache_axes(model), counters=counters(model))
    caches = written_inputs(model).union(habits.caches)
    for port in model.inputs:
        is_by_token = len(port.shape or ()) in (2, 3) and not port.containers
        if is_by_token and caches and port.name not in caches:
            habits.sequences[port.name] = 1
        if port.shape is None or port.containers:
            habits.open_axes[port.name] = None
        else:
            open_axes = ((i, n) for i, n in enumerate(port.shape) if not isinstance(n, int))
            habits.note(port.name, {i: name or (port.name, i) for i, name in open_axes})
    return habits
