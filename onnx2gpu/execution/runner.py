"""Runs the bodies of a model, segment by segment, with the host's operators between them."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from onnx2gpu.execution import control
from onnx2gpu.execution.blame import IndexOutOfRange
from onnx2gpu.execution.bodies import TO_HOST
from onnx2gpu.execution.repairs import Failure
from onnx2gpu.execution.segment_cache import SegmentCache
from onnx2gpu.execution.signature import on_host
from onnx2gpu.execution.values import Data, Value
from onnx2gpu.execution.variant import Variant
from onnx2gpu.graph.speculation import FINITE, UNPADDED
from onnx2gpu.graph.tensor import MAX_SIZES, Constant, Tensor
from onnx2gpu.importer.tracer import CALL_COUNTER, bind_outputs, blaming, keywords, operator_of
from onnx2gpu.limits import MAX_ELEMENTS, check_limit
from onnx2gpu.model import Body, Node
from onnx2gpu_runtime.errors import ModelError, UnsupportedError
from onnx2gpu_runtime.memory.arrays import DeviceArray, join
from onnx2gpu_runtime.plan import Array, Extents, Reported, Status
from onnx2gpu_runtime.running.workspace import Workspace

Launcher: TypeAlias = Callable[[Workspace, Variant, Extents, Sequence[Data]], Sequence[Data]]
"""Runs a segment's program on its inputs, for a call that wants more than new outputs."""

_NOTHING: frozenset[Any] = frozenset()
_FINITE = frozenset([FINITE])
_CALLS_AFTER_PADDING = 64
_NO_CALLS = np.zeros(2, np.uint32)
_NEWEST_OPSET = 1 << 30


class Runner:
    """Serves one call at a time. `values.Runner` describes its methods."""

    def __init__(self, segments: SegmentCache, workspace: Workspace) -> None:
        self._segments, self.workspace = segments, workspace
        self.overridden = _NOTHING
        """The initializers that this call feeds."""
        self.launcher: Launcher | None = None
        self._padded_calls = 0
        self._around: Mapping[str, Value] = {}
        """The values of the body that the current control operator is in."""

    def run_nodes(
        self, body: Body, values: dict[str, Value], batch: str | None = None
    ) -> list[Value]:
        """`values` holds the body's inputs and what it uses from outside. It is written to.

        `batch` names a NumPy array among them whose upload is worth overlapping.
        """
        segments, count = self._segments, len(body.nodes)
        start, read_back, broken, tries = 0, _NOTHING, self._doubted(), 0
        values[CALL_COUNTER] = _NO_CALLS
        while start < count:
            site = body, start, self.overridden, read_back, batch, broken
            prepared = variant, numbers, arguments = segments.prepare(site, values, self.workspace)
            segment = variant.segment
            outputs: Sequence[Data] = ()
            if program := variant.program:
                if variant.counter_place is not None:
                    call = next(segments.calls), secrets.randbits(32)
                    arguments[variant.counter_place] = np.array(call, np.uint32)
                extents, inputs = numbers.extents, variant.inputs(arguments, numbers)
                try:
                    if self.launcher:
                        outputs = self.launcher(self.workspace, variant, extents, inputs)
                    else:
                        outputs = self.workspace.run(program, extents, inputs)
                except Reported as reported:
                    if assumption := self._react(variant, reported, tries):
                        broken |= {assumption}
                    else:
                        tries += 1
                    continue
            variant.add_results(values, prepared, outputs)
            # NaN counts for this run alone, so that one does not slow the calls after it.
            start, read_back, broken, tries = segment.end, segment.read_back, broken - _FINITE, 0
            if segment.hands_over:
                values.update(self._run_on_host(body.nodes[start], values))
                start, read_back = start + 1, _NOTHING
            if start < count:
                self._drop_dead(values, body, start, read_back)
        return [
            values[name] if name in values else segments.bodies.constant(name)
            for name in body.outputs
        ]

    def function(self, body: Body) -> Callable[[Sequence[Value]], list[Value]]:
        around = self._around
        used = {
            name: around[name] for name in self._segments.bodies.last_uses(body) if name in around
        }
        # Uploaded now, or else every iteration would copy them.
        used |= {name: self.data(x) for name, x in used.items() if isinstance(x, np.ndarray)}

        def call(arguments: Sequence[Value]) -> list[Value]:
            if len(arguments) != len(body.inputs):
                raise ModelError(f"its body has {len(body.inputs)} inputs, not {len(arguments)}")
            return self.run_nodes(body, used | dict(zip(body.inputs, arguments, strict=True)))

        return call

    def compute(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        body = _single_node(operator, len(inputs), **attributes)
        return self.run_nodes(body, dict(zip(body.inputs, inputs, strict=True)))[0]

    def array(self, value: Value) -> Array:
        if isinstance(value, Constant):
            return value.load()
        if isinstance(value, Tensor):
            return self.array(self.run_nodes(TO_HOST, {TO_HOST.inputs[0]: value})[0])
        if not isinstance(value, np.ndarray | DeviceArray):
            raise ModelError(
                f"expected a tensor, not {'nothing' if value is None else 'a sequence'}"
            )
        return on_host(value)

    def data(self, value: Value) -> Data:
        if isinstance(value, DeviceArray):
            return value
        array = self.array(value)
        if array.size <= MAX_SIZES:
            return array.view()  # A session copies views, so this never reaches a caller.
        return join(self._segments.device.arrays, [array], array.shape)

    def join(self, parts: Sequence[Data], shape: tuple[int, ...]) -> Data:
        size = sum(part.size for part in parts)
        check_limit(size, MAX_ELEMENTS, f"a tensor of {list(shape)} elements")
        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        if size and len(arrays) < len(parts):
            return join(self._segments.device.arrays, parts, shape)
        return np.concatenate([on_host(part) for part in parts], axis=None).reshape(shape)

    def _drop_dead(
        self, values: dict[str, Value], body: Body, start: int, read_back: frozenset[str]
    ) -> None:
        last_uses = self._segments.bodies.last_uses(body)
        for name in values.keys() - read_back - {CALL_COUNTER}:
            if last_uses.get(name, -1) < start:
                del values[name]

    def _doubted(self) -> frozenset[Status]:
        """A batch that had padding will have it for many more tokens."""
        if not self._padded_calls:
            return _NOTHING
        self._padded_calls -= 1
        return frozenset([UNPADDED])

    def _react(self, variant: Variant, reported: Reported, tries: int) -> Status | None:
        """Return the assumption that the next try must do without, or else repair the plan.

        The first report decides, as later ones may follow from it.
        """
        if any(words[UNPADDED] for words in reported.reports.values()):
            self._padded_calls = _CALLS_AFTER_PADDING
            return UNPADDED
        dispatches, reports = variant.plan.dispatches, sorted(reported.reports.items())
        failures = [Failure(dispatches[number].nodes, words) for number, words in reports]
        nodes, words = failures[0]
        if words[Status.CUT_SHORT]:
            raise UnsupportedError(
                f"node {' or '.join(map(repr, nodes))} needs longer loops than this driver runs"
            ) from None
        if failures[0].needs_float32:
            self._segments.repair(variant, failures, tries)
            return None
        if words[FINITE]:
            return FINITE
        raise IndexOutOfRange(words[Status.INDEX], words[Status.LIMIT], tuple(nodes)) from None

    def _run_on_host(self, node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
        constant = self._segments.bodies.constant
        inputs = [values[k] if k in values else constant(k) if k else None for k in node.inputs]
        outer, self._around = self._around, values
        try:
            with blaming(node):
                if node.operator in control.FUNCTIONS:
                    function = control.function_of(node)
                    return bind_outputs(node, function(self, *inputs, **node.attributes))
                operator = operator_of(node)
                arrays = [None if value is None else self.array(value) for value in inputs]
                return bind_outputs(node, operator.function(*arrays, **keywords(node, operator)))
        finally:
            self._around = outer


@lru_cache(maxsize=256)
def _single_node(operator: str, input_count: int, **attributes: Any) -> Body:
    inputs = tuple(f"\0{operator} input {number}" for number in range(input_count))
    outputs = (f"\0{operator} output",)
    node = Node(operator, operator, _NEWEST_OPSET, inputs, outputs, attributes)
    return Body(inputs, outputs, (node,))
