"""Runs the bodies of a model, segment by segment."""

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from onnx2gpu.execution.segment import Numbers, Segment
from onnx2gpu.execution.signature import Data, Habits, Value, on_host
from onnx2gpu.execution.splitting import Lifetimes, trace_segment
from onnx2gpu.execution.tuning import Tuner
from onnx2gpu.graph.tensor import Constant, Tensor
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.importer.tracer import CALL_COUNTER, bind_outputs, blaming, keywords, operator_of
from onnx2gpu.model import Body, Model, Node
from onnx2gpu.planner.kernel import Options
from onnx2gpu.planner.packing import NeedsFloat32
from onnx2gpu_runtime.device import Device
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.plan import Array, Reported, Status
from onnx2gpu_runtime.program import Program
from onnx2gpu_runtime.weights import Weights
from onnx2gpu_runtime.workspace import Workspace

logger = logging.getLogger("onnx2gpu")

MAX_VARIANTS = 32
"""How many plans are kept for one place in a model."""


@dataclass
class _Place:
    """Where a segment starts."""

    variants: list[Segment] = field(default_factory=list)
    pinned: set[str] = field(default_factory=set)


class Executor:
    """What all calls of a session share: its plans and its weights."""

    def __init__(self, model: Model, device: Device, options: Options, tune: bool) -> None:
        self.model, self.device, self.options = model, device, options
        self.weights = Weights(device)
        self.constant = cache(lambda name: initializer_tensor(name, model.initializers[name]))
        self.lifetimes = cache(Lifetimes)
        self.calls = itertools.count()
        self.places: dict[tuple[Body, int, frozenset[str]], _Place] = defaultdict(_Place)
        self._tuner = Tuner(device, self.weights) if tune else None
        self._habits = _declared_habits(model)
        self._lock = threading.RLock()
        self._idle: list[Workspace] = []

    def run(self, feed: dict[str, Value], overridden: frozenset[str]) -> list[Value]:
        """`overridden` names the initializers in `feed`."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.device)
        try:
            return Runner(self, workspace, overridden).run_nodes(self.model.body, feed)
        finally:
            self._idle.append(workspace)

    def array(self, constant: Tensor) -> Array:
        return Runner(self, Workspace(self.device), frozenset()).array(constant)

    def prepare(
        self, runner: "Runner", body: Body, start: int, values: Mapping[str, Value]
    ) -> tuple[Segment, Numbers, list[Data]]:
        """Find or make the segment for these values. Returns its numbers and its arrays too."""
        place = self.places[body, start, runner.overridden]
        misses = []
        for segment in place.variants:
            arguments = [values.get(name) for name in segment.signature.names]
            key, arrays = segment.shape_key(arguments)
            if numbers := segment.known.get(key):
                return segment, numbers, arrays
            misses.append((segment, key, arguments, arrays))
        with self._lock:
            for segment, key, arguments, arrays in misses:
                if numbers := segment.learn(key, arguments):
                    return segment, numbers, arrays
            while True:
                try:
                    found = self._compile(runner, body, start, values, place)
                except NeedsFloat32 as error:
                    self.widen([error.node])
                else:
                    place.variants = [found[0], *place.variants[: MAX_VARIANTS - 1]]
                    return found

    def widen(self, nodes: Sequence[str]) -> None:
        """Compute some nodes in float32 from now on."""
        logger.info("Half precision is too narrow for %s: using float32 there", list(nodes))
        with self._lock:
            self.options = replace(self.options, wide=self.options.wide.union(nodes))
            for place in list(self.places.values()):
                place.variants = []

    def _compile(
        self, runner: "Runner", body: Body, start: int, values: Mapping[str, Value], place: _Place
    ) -> tuple[Segment, Numbers, list[Data]]:
        lifetimes = self.lifetimes(body)
        trace = trace_segment(lifetimes, start, values, self.constant, self._habits, place.pinned)
        self.places[body, trace.end, runner.overridden].pinned |= trace.read_back - set(
            body.nodes[trace.end].inputs if trace.hands_over else ()
        )
        for name, result in trace.results.items():
            if isinstance(result, Tensor):
                axes = {axis: n for axis, n in enumerate(result.shape) if not isinstance(n, int)}
                self._habits.note(name, axes)

        def planned(options: Options) -> tuple[Segment, Numbers, list[Data]]:
            on_host = body.outputs if body is self.model.body or body is _COPY else ()
            segment = Segment(trace, frozenset(on_host), options)
            arguments = [values[name] for name in segment.signature.names]
            key, arrays = segment.shape_key(arguments)
            numbers = segment.learn(key, arguments)
            assert numbers, "a plan must pass its own guards"
            return segment, numbers, arrays

        found = segment, _, _ = (
            self._tuner.tune(planned, self.options, runner.workspace)
            if self._tuner
            else planned(self.options)
        )
        if segment.outputs:
            segment.program = Program(self.device, segment.blueprint.plan, self.weights)
        return found


def _declared_habits(model: Model) -> Habits:
    habits = Habits()
    for port in model.inputs:
        if port.shape is None or port.containers:
            habits.open_axes[port.name] = None
        else:
            open_axes = ((i, n) for i, n in enumerate(port.shape) if not isinstance(n, int))
            habits.note(port.name, {i: name or (port.name, i) for i, name in open_axes})
    return habits


class Runner:
    """One call. Control operators use it to run their bodies and to look at values."""

    __slots__ = ("_executor", "_values", "overridden", "workspace")

    def __init__(
        self, executor: Executor, workspace: Workspace, overridden: frozenset[str]
    ) -> None:
        self._executor, self.workspace, self.overridden = executor, workspace, overridden
        self._values: Mapping[str, Value] = {}

    def run_body(self, body: Body, arguments: Sequence[Value]) -> list[Value]:
        """Run a body of the current node, which may use the values around it."""
        outer = self._values
        used = self._executor.lifetimes(body).last_use
        values = {name: outer[name] for name in used if name in outer}
        values.update(zip(body.inputs, arguments, strict=True))
        try:
            return self.run_nodes(body, values)
        finally:
            self._values = outer

    def array(self, value: Value) -> Array:
        """A tensor's data on the host. It may be shared, so it must not be written to."""
        if isinstance(value, Constant):
            return value.load()
        if isinstance(value, Tensor):
            return self.array(self.run_nodes(_COPY, {"x": value})[0])
        assert value is not None and not isinstance(value, list)
        return on_host(value)

    def run_nodes(self, body: Body, values: dict[str, Value]) -> list[Value]:
        executor, start, nodes = self._executor, 0, body.nodes
        while start < len(nodes):
            values[CALL_COUNTER] = _NO_CALLS
            segment, numbers, arrays = executor.prepare(self, body, start, values)
            try:
                outputs = self._launch(segment, numbers, arrays)
            except Reported as reported:
                self._react(segment, reported)
                continue
            for name, recipe in segment.recipes.items():
                values[name] = recipe(arrays, outputs, numbers.results)
            start = segment.trace.end
            if segment.trace.hands_over:
                values.update(self._run_on_host(nodes[start], values))
                start += 1
            if start < len(nodes):
                last_use, kept = executor.lifetimes(body).last_use, segment.trace.read_back
                values = {
                    k: v for k, v in values.items() if last_use.get(k, -1) >= start or k in kept
                }
        return [self._value(name, values) for name in body.outputs]

    def _value(self, name: str, values: Mapping[str, Value]) -> Value:
        return values[name] if name in values else self._executor.constant(name) if name else None

    def _launch(self, segment: Segment, numbers: Numbers, arrays: list[Data]) -> Sequence[Data]:
        if not segment.outputs:
            return ()
        if segment.counter_place is not None:
            arrays[segment.counter_place] = np.array(next(self._executor.calls), np.uint32)
        inputs = [arrays[place] for place in segment.input_places]
        return self.workspace.run(segment.program, numbers.extents, inputs)

    def _react(self, segment: Segment, reported: Reported) -> None:
        """The first report counts, as later ones may follow from it."""
        first = min(reported.reports)
        words, nodes = reported.reports[first], segment.blueprint.kernels[first].nodes
        if not words[Status.OVERFLOW]:
            raise InputError(
                f"index {words[Status.INDEX]} is out of range for an axis of length "
                f"{words[Status.LIMIT]}, in node {' or '.join(map(repr, nodes))}"
            ) from None
        self._executor.widen(nodes)

    def _run_on_host(self, node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        operator, self._values = operator_of(node), values
        inputs = [self._value(name, values) for name in node.inputs]
        options = keywords(node, operator)
        with blaming(node):
            if operator.place == "control":
                return bind_outputs(node, operator.function(self, *inputs, **options))
            arrays = [None if value is None else self.array(value) for value in inputs]
            return bind_outputs(node, operator.function(*arrays, **options))


_NO_CALLS = np.zeros((), np.uint32)
_COPY = Body(("x",), ("y",), (Node("constant", "Identity", 1, ("x",), ("y",)),))
