"""A traced and planned run of nodes, which serves every shape that passes its guards."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnx2gpu.execution.signature import Data, Value, identity, on_host, walk
from onnx2gpu.execution.splitting import Trace
from onnx2gpu.graph.formulas import compile_formulas
from onnx2gpu.graph.sizes import Size, hint
from onnx2gpu.graph.tensor import (
    MAX_SIZES,
    Constant,
    Elementwise,
    Input,
    Sizes,
    Tensor,
    ancestry,
)
from onnx2gpu.importer.tracer import CALL_COUNTER, Traced
from onnx2gpu.planner.blueprint import Blueprint
from onnx2gpu.planner.kernel import Options
from onnx2gpu_runtime.arrays import DeviceArray
from onnx2gpu_runtime.plan import Extents, Role

if TYPE_CHECKING:
    from onnx2gpu_runtime.program import Program

MAX_SHAPES = 128
"""How many shapes a segment remembers its numbers for."""


class Numbers(NamedTuple):
    """What a segment's formulas give for one shape."""

    extents: Extents
    results: Sequence[Any]
    """The elements and lengths of the results that the host makes."""


Recipe = Callable[[Sequence[Data], Sequence[Data], Sequence[Any]], Value]
"""Makes a result from the arguments' arrays, the plan's outputs and `Numbers.results`."""


class Segment:
    program: "Program"
    """Set by whoever loads the plan, unless it is empty."""

    def __init__(self, trace: Trace, wanted_on_host: frozenset[str], options: Options) -> None:
        self.trace, self.signature = trace, trace.signature
        self.outputs: dict[Tensor, Role] = {}
        self._sizes: list[Size] = []
        on_host = wanted_on_host | trace.read_back
        self.recipes = {k: self._recipe(v, k in on_host) for k, v in trace.results.items()}
        self.blueprint = Blueprint(self.outputs, options)
        self.input_places = [self.signature.inputs[x][1] for x in self.blueprint.inputs]
        places = dict(self.signature.inputs.values())
        self.counter_place = places.get(CALL_COUNTER)
        sizes = [*self.blueprint.sizes, *self._sizes]
        self._formulas = compile_formulas(self.signature.scope, sizes)
        self.known: dict[tuple[object, ...], Numbers] = {}
        """By `shape_key`."""

    def shape_key(self, values: Sequence[Value]) -> tuple[tuple[object, ...], list[Data]]:
        """A quick stand-in for everything that the guards look at, and the values' arrays."""
        key: list[object] = []
        arrays: list[Any] = []
        pinned = self.signature.pinned
        for name, value in zip(self.signature.names, values, strict=True):
            for part in (value,) if type(value) is np.ndarray else walk(value):
                if isinstance(part, np.ndarray | DeviceArray):
                    arrays.append(part)
                    key += part.shape, part.dtype
                    if name in pinned:
                        key.append(on_host(part).tobytes())
                else:
                    key.append(len(part) if isinstance(part, list) else identity(part))
        return tuple(key), arrays

    def learn(self, key: tuple[object, ...], values: Sequence[Value]) -> Numbers | None:
        """Evaluate the formulas for a new shape. None if it needs another plan."""
        structure, symbols = self.signature.describe(values)
        if structure != self.signature.structure or (sizes := self._formulas(symbols)) is None:
            return None
        if len(self.known) >= MAX_SHAPES:
            del self.known[next(iter(self.known))]
        count = len(self.blueprint.sizes)
        numbers = self.known[key] = Numbers(self.blueprint.extents(sizes), sizes[count:])
        return numbers

    def _recipe(self, x: Traced, is_wanted_on_host: bool) -> Recipe:
        if isinstance(x, list):
            items = [self._recipe(item, is_wanted_on_host) for item in x]
            return lambda *sources: [item(*sources) for item in items]
        if x is None or isinstance(x, Constant) or (_is_lazy_weight(x) and not is_wanted_on_host):
            return lambda *_: x
        if isinstance(x, Input):
            place = self.signature.inputs[x][1]
            return lambda arrays, _, __: arrays[place]
        if x.is_empty:
            lengths = self._evaluated(iter(x.shape))
            return lambda _, __, numbers: np.empty(numbers[lengths], x.dtype)
        if isinstance(x, Sizes):
            items_at, shape = self._evaluated(x.elements.flat), x.elements.shape
            return lambda _, __, numbers: np.array(numbers[items_at], x.dtype).reshape(shape)
        if is_wanted_on_host or hint(x.size) <= MAX_SIZES:
            self.outputs[x] = Role.OUTPUT
        self.outputs.setdefault(x, Role.DEVICE_OUTPUT)
        number = list(self.outputs).index(x)
        return lambda _, outputs, __: outputs[number]

    def _evaluated(self, sizes: Iterator[Size]) -> slice:
        start = len(self._sizes)
        self._sizes += sizes
        return slice(start, len(self._sizes))


def _is_lazy_weight(x: Tensor) -> bool:
    """Quantised weights stay so until the product that reads them, in whichever segment."""
    return x.is_fixed and all(
        isinstance(y, Constant | Elementwise) and all(isinstance(n, int) for n in y.shape)
        for y in ancestry([x], lambda y: False)
    )
