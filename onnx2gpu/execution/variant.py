"""A segment that is ready to run on a device, with its numbers for the shapes that it has met."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnx2gpu.execution.segment import Output, Segment
from onnx2gpu.execution.values import Value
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
        self.known = OrderedDict[tuple[object, ...], Numbers]()
        """By the key that `Signature.bind` gives."""
        self._sources = dict(segment.results)
        self._evaluate = segment.formulas.compiled()

    def output_number(self, name: str) -> int | None:
        """Which of the plan's outputs a value is, if it is one."""
        source = self._sources.get(name)
        return source.number if isinstance(source, Output) else None

    def prepare(self, values: Mapping[str, Value]) -> Prepared | None:
        """None if the values need another plan."""
        key, arguments = self.signature.bind(values)
        if numbers := self.known.get(key):
            return self, numbers, arguments
        symbols = self.signature.symbols(arguments)
        if symbols is None or (results := self._evaluate(symbols)) is None:
            return None
        numbers = self.known[key] = Numbers(self.segment.executable.extents(results), results)
        if len(self.known) > MAX_SHAPES:
            self.known.popitem(last=False)
        return self, numbers, arguments
