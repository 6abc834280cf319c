"""What a segment assumed of its arguments, and how they give its symbols their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from onnx2gpu.execution.fixed import key_of
from onnx2gpu.execution.values import Data, SharedList, Value
from onnx2gpu.graph.dtypes import is_float
from onnx2gpu_runtime.memory.arrays import DeviceArray
from onnx2gpu_runtime.plan import Array

ARRAYS = np.ndarray, DeviceArray
_ARRAY_TYPES = frozenset(ARRAYS)
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    forms: tuple[object, ...]
    """As `form_of` gives them."""
    pinned: frozenset[str]
    """The arguments whose elements are symbols too, so that the host can compute with them."""

    def bind(self, values: Mapping[str, Value]) -> tuple[tuple[object, ...], list[Any]]:
        """A quick stand-in for everything that the guards look at, and the arguments."""
        key: list[object] = []
        arguments = []
        for name in self.names:
            arguments.append(value := values.get(name))
            if isinstance(value, ARRAYS):
                key += value.shape, value.dtype
                if name in self.pinned:
                    key.append(on_host(value).tobytes())
            else:
                key.append(form_of(value, False))
        return tuple(key), arguments

    def symbols(self, arguments: Sequence[Value]) -> list[Any] | None:
        """The values of the symbols, or None if the arguments are of another form."""
        if not self.pinned and _ARRAY_TYPES.issuperset(map(type, arguments)):
            # The same as below, without a step in Python for each of a decoder's many caches.
            shapes = list(map(_shape, arguments))
            forms = tuple(zip(map(_dtype, arguments), map(len, shapes), strict=True))
            return list(chain.from_iterable(shapes)) if forms == self.forms else None
        symbols: list[Any] = []
        for name, form, value in zip(self.names, self.forms, arguments, strict=True):
            if form_of(value, name in self.pinned) != form:
                return None
            if isinstance(value, ARRAYS):
                symbols += numbers_of(value) if name in self.pinned else value.shape
        return symbols


def form_of(value: Value, is_pinned: bool) -> object:
    """What must be the same in a call as it was when tracing."""
    if isinstance(value, ARRAYS):
        return value.dtype, value.shape if is_pinned else value.ndim
    if isinstance(value, list | SharedList):
        return "sequence"
    return None if value is None else key_of(value)


def on_host(data: Data) -> Array:
    return data.numpy() if isinstance(data, DeviceArray) else data


def numbers_of(data: Data) -> list[Any]:
    return list(map(float if is_float(data.dtype) else int, on_host(data).flat))
