"""A segment that is ready to run on a device, with its numbers for the shapes that it has met."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx2gpu.execution.segment import Output, Segment
from onnx2gpu.execution.values import Data, Value
from onnx2gpu.importer.tracer import CALL_COUNTER
from onnx2gpu_runtime.plan import Extents
from onnx2gpu_runtime.running.program import Program

MAX_SHAPES = 128
"""How many shapes a variant remembers its numbers for."""


class Numbers(NamedTuple):
    """What a segment's formulas give for one shape."""

    extents: Extents
    results: Sequence[Any]


Prepared: TypeAlias = tuple["Variant", Numbers, list[Any]]
"""A variant with its numbers and its arguments for one run."""


class Variant:
    """Threads share it without a lock."""

    def __init__(self, segment: Segment, program: Program | None = None) -> None:
        self.segment, self.signature = segment, segment.signature
        self.plan = segment.executable.plan
        self.program = program
        """None if the host makes all of its results."""
        names = segment.signature.names
        self.counter_place = names.index(CALL_COUNTER) if CALL_COUNTER in names else None
        self.grows = bool(self.plan.caches or segment.executable.live)
        """Whether each call is expected to have a new shape."""
        self.known = OrderedDict[tuple[object, ...], Numbers]()
        """By the key that `Signature.bind` gives."""
        self._extents = OrderedDict[tuple[int, ...], Extents]()
        """By the values that they are made of. Shapes that share them share recorded commands."""
        self._recorded = segment.executable.recorded
        self._outputs = {k: x.number for k, x in segment.results if isinstance(x, Output)}
        self._others = [(k, x) for k, x in segment.results if not isinstance(x, Output)]
        self._evaluate = segment.formulas.compiled()

    def output_number(self, name: str) -> int | None:
        """Which of the plan's outputs a value is, if it is one."""
        return self._outputs.get(name)

    def prepare(self, values: Mapping[str, Value]) -> Prepared | None:
        """None if the values need another plan."""
        if self.grows:
            arguments = list(map(values.get, self.signature.names))
            numbers = self._numbers(arguments)
        else:
            key, arguments = self.signature.bind(values)
            if not (numbers := self.known.get(key)) and (numbers := self._numbers(arguments)):
                _remember(self.known, key, numbers)
        return (self, numbers, arguments) if numbers else None

    def inputs(self, arguments: Sequence[Any], numbers: Numbers) -> list[Data]:
        """What the plan takes."""
        inputs = [arguments[place] for place in self.segment.input_places]
        for position, (start, end) in self.segment.slices.items():
            inputs[position] = inputs[position][numbers.results[start] : numbers.results[end]]
        if live := self.segment.executable.live:
            inputs.append(np.array([numbers.results[place] for place in live], np.int32))
        return inputs

    def add_results(
        self, values: dict[str, Value], prepared: Prepared, outputs: Sequence[Data]
    ) -> None:
        _, numbers, arguments = prepared
        for name, number in self._outputs.items():
            values[name] = outputs[number]
        for name, source in self._others:
            values[name] = source(arguments, numbers.results)

    def _numbers(self, arguments: Sequence[Value]) -> Numbers | None:
        symbols = self.signature.symbols(arguments)
        if symbols is None or (results := self._evaluate(symbols)) is None:
            return None
        key = tuple(map(results.__getitem__, self._recorded))
        if not (extents := self._extents.get(key)):
            _remember(self._extents, key, extents := self.segment.executable.extents(results))
        return Numbers(extents, results)


def _remember(cache: OrderedDict[Any, Any], key: object, value: object) -> None:
    cache[key] = value
    if len(cache) > MAX_SHAPES:
        cache.popitem(last=False)
