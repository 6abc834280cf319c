"""A traced and planned run of nodes, which serves every shape that passes its guards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from onnx2gpu.execution.splitting import Trace
from onnx2gpu.execution.values import Data, Value
from onnx2gpu.graph.formulas import compile_formulas
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.tensor import MAX_SIZES, Constant, Elementwise, Sizes, Tensor, ancestry
from onnx2gpu.importer.constants import FourBit
from onnx2gpu.importer.tracer import CALL_COUNTER, Opaque, Traced
from onnx2gpu.planner.blueprint import Blueprint
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.plan import Extents, Role

if TYPE_CHECKING:
    from onnx2gpu_runtime.running.program import Program

MAX_SHAPES = 128
"""How many shapes a segment remembers its numbers for."""


class Numbers(NamedTuple):
    """What a segment's formulas give for one shape."""

    extents: Extents
    results: Sequence[Any]
    """The elements and lengths of the results that the host makes."""


Prepared: TypeAlias = tuple["Segment", Numbers, list[Any]]
"""A segment with its numbers and its arguments for one run."""
Recipe: TypeAlias = Callable[[Sequence[Value], Sequence[Data], Sequence[Any]], Value]
"""Makes a result from the arguments, the plan's outputs and `Numbers.results`."""


class Segment:
    program: "Program"
    """Set by whoever loads the plan, unless it has no outputs."""

    def __init__(self, trace: Trace, wanted_on_host: frozenset[str], options: Options) -> None:
        self.trace, self.signature, self.options = trace, trace.signature, options
        self.outputs: dict[Tensor, Role] = {}
        self._output_numbers: dict[Tensor, int] = {}
        self._sizes: list[Size] = []
        on_host = wanted_on_host | trace.read_back
        self.recipes = [(k, self._recipe(v, k in on_host)) for k, v in trace.results.items()]
        self.blueprint = Blueprint(self.outputs, options)
        self.input_places = [self.signature.places[x] for x in self.blueprint.inputs]
        names = self.signature.names
        self.counter_place = names.index(CALL_COUNTER) if CALL_COUNTER in names else None
        sizes = [*self.blueprint.sizes, *self._sizes]
        self._formulas = compile_formulas(self.signature.scope, sizes)
        self.known: dict[tuple[object, ...], Numbers] = {}
        """By the key that `Signature.bind` gives."""

    def learn(self, values: Mapping[str, Value]) -> Prepared | None:
        """Evaluate the formulas for a new shape. None if it needs another plan."""
        key, arguments = self.signature.bind(values)
        symbols = self.signature.symbols(arguments)
        if symbols is None or (sizes := self._formulas(symbols)) is None:
            return None
        if len(self.known) >= MAX_SHAPES:
            del self.known[next(iter(self.known))]
        count = len(self.blueprint.sizes)
        numbers = self.known[key] = Numbers(self.blueprint.extents(sizes), sizes[count:])
        return self, numbers, arguments

    def _recipe(self, x: Traced, is_wanted_on_host: bool) -> Recipe:
        if x is None:
            return lambda *_: None
        if isinstance(x, Opaque) or x in self.signature.places:
            place = self.signature.places[x]
            return lambda arguments, _, __: arguments[place]
        if isinstance(x, Constant) or (not is_wanted_on_host and _is_lazy_weight(x)):
            return lambda *_: x
        if x.is_empty:
            lengths = self._evaluated(x.shape)
            return lambda _, __, numbers: np.empty(numbers[lengths], x.dtype)
        if isinstance(x, Sizes):
            items, shape = self._evaluated(x.elements.flat), x.elements.shape
            return lambda _, __, numbers: np.array(numbers[items], x.dtype).reshape(shape)
        # The host often needs a tiny result next. One with an open length may not stay tiny.
        if is_wanted_on_host or (isinstance(x.size, int) and x.size <= MAX_SIZES):
            self.outputs[x] = Role.OUTPUT
        self.outputs.setdefault(x, Role.DEVICE_OUTPUT)
        number = self._output_numbers.setdefault(x, len(self._output_numbers))
        return lambda _, outputs, __: outputs[number]

    def _evaluated(self, sizes: Iterable[Size]) -> slice:
        start = len(self._sizes)
        self._sizes += sizes
        return slice(start, len(self._sizes))


def _is_lazy_weight(x: Tensor) -> bool:
    """Quantised weights stay so until the product that reads them, in whichever segment."""
    return x.is_fixed and all(
        isinstance(y, Constant | Elementwise) and all(isinstance(n, int) for n in y.shape)
        for y in ancestry([x], lambda y: isinstance(y, FourBit))
    )
