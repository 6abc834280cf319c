"""Finds the segment that fits the values at hand, and plans one if there is none."""

import contextvars
import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from onnx2gpu.execution.segment import Prepared, Segment
from onnx2gpu.execution.signature import Habits
from onnx2gpu.execution.splitting import last_uses, trace_segment
from onnx2gpu.execution.tuning import Planner, Tuner
from onnx2gpu.execution.values import Value
from onnx2gpu.graph.convolution import finite_inputs
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.importer.registry import lookup
from onnx2gpu.model import Body, Model, Node
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.packing import NeedsFloat32, nodes_with_unfit_weights
from onnx2gpu_runtime.devices.device import Device
from onnx2gpu_runtime.running.program import Program
from onnx2gpu_runtime.running.weights import Weights
from onnx2gpu_runtime.running.workspace import Workspace

logger = logging.getLogger("onnx2gpu")

MAX_VARIANTS = 32
"""How many plans are kept for one place in a model."""
MAX_SIZED_VARIANTS = 3
"""Inside a loop or a branch, later plans than these serve inputs of any size."""

TO_HOST = Body(("\0in",), ("\0out",), (Node("constant", "Identity", 1, ("\0in",), ("\0out",)),))
"""Computes a constant that was left to the device, and reads it back."""

Place = tuple[Body, int, frozenset[str], frozenset[str], bool]
"""A body, the first node, the overridden initializers, what was just read back for it, and
whether to assume `finite_inputs`."""


@dataclass
class _Variants:
    segments: list[Segment] = field(default_factory=list)
    """The newest first. It is replaced and never changed, so that calls read it without a lock."""
    pinned: frozenset[str] = frozenset()
    """What the newest one pinned, which saves the next trace from finding out again."""


class SegmentCache:
    """What all calls of a session share: its plans and its weights."""

    def __init__(self, model: Model, device: Device, options: Options, tune: bool) -> None:
        self.model, self.device = model, device
        self.options = replace(options, wide=options.wide.union(_wide_nodes(model.body)))
        self.weights = Weights(device)
        self.constant = cache(lambda name: initializer_tensor(name, model.initializers[name]))
        self.last_uses = cache(last_uses)
        self.calls = itertools.count()
        """Numbers the runs of random operators."""
        self.planned = 0
        """How many plans it has made, with those that it has dropped since."""
        self._places: dict[Place, _Variants] = defaultdict(_Variants)
        self._host_outputs = {body: frozenset(body.outputs) for body in (model.body, TO_HOST)}
        """For each body that calls start from."""
        self._tuner = Tuner(device, self.weights) if tune else None
        self._habits = _declared_habits(model)
        self._lock = threading.RLock()

    def kept(self) -> list[Segment]:
        return [item for variants in list(self._places.values()) for item in variants.segments]

    def selection(self, outputs: tuple[str, ...], on_host: frozenset[str]) -> Body:
        """The model's body, planned for only these outputs, and to read back only some."""
        self.device.context.ensure_ready()  # After a fork, the lock may never be released.
        with self._lock:
            for body, known in self._host_outputs.items():
                if (body.outputs, known) == (outputs, on_host):
                    return body
            body = replace(self.model.body, outputs=outputs)
            self._host_outputs[body] = on_host
            return body

    def prepare(self, place: Place, values: Mapping[str, Value], workspace: Workspace) -> Prepared:
        variants = self._places[place]
        for segment in variants.segments:
            key, arguments = segment.signature.bind(values)
            if numbers := segment.known.get(key):
                return segment, numbers, arguments
        self.device.context.ensure_ready()  # After a fork, the lock may never be released.
        with self._lock:
            for segment in variants.segments:
                if prepared := segment.learn(values):
                    return prepared
            prepared = self._compile(place, values, workspace)
            variants.segments = [prepared[0], *variants.segments[: MAX_VARIANTS - 1]]
            return prepared

    def widen(self, nodes: Iterable[str], failed: Options) -> None:
        """Use float32 from now on for nodes whose values overflowed under the `failed` options."""
        with self._lock:
            self._widen_new_plans(frozenset(nodes), failed)
            for variants in list(self._places.values()):
                variants.segments = []

    def _widen_new_plans(self, wide: frozenset[str], failed: Options) -> None:
        logger.info("Half precision is too narrow for %s: using float32 there", sorted(wide))
        # If they were wide already, the cause lies elsewhere, and only float32 is sure to end.
        half = self.options.half and not wide <= failed.wide
        self.options = replace(self.options, half=half, wide=self.options.wide | wide)

    def _compile(self, place: Place, values: Mapping[str, Value], workspace: Workspace) -> Prepared:
        (body, start, *_, finite), variants = place, self._places[place]
        is_main = body in self._host_outputs and body is not TO_HOST
        context = contextvars.copy_context()
        context.run(finite_inputs.set, finite)
        trace = context.run(
            trace_segment,
            body,
            start,
            self.last_uses(body),
            values,
            self.constant,
            self._habits,
            variants.pinned,
        )
        variants.pinned = trace.signature.pinned
        guard_volume = is_main or len(variants.segments) < MAX_SIZED_VARIANTS
        trace.signature.seal(guard_volume, is_first=start == 0)
        for name, result in trace.results.items():
            if isinstance(result, Tensor):
                # Labels outlive this trace, and formulas of different traces cannot be compared.
                axes = {i: hash(n) for i, n in enumerate(result.shape) if not isinstance(n, int)}
                self._habits.note(name, axes)
        wanted_on_host = self._host_outputs.get(body, frozenset())

        def planned(options: Options) -> Prepared:
            prepared = Segment(trace, wanted_on_host, options).learn(values)
            assert prepared, "a plan must pass its own guards"
            return prepared

        while True:
            try:
                return self._load(planned, workspace)
            except NeedsFloat32 as error:
                # Other plans stay, and so do their results' bits: their own weights did fit.
                unfit = nodes_with_unfit_weights(planned(self.options)[0].blueprint.plan)
                self._widen_new_plans(unfit | {error.node}, self.options)

    def _load(self, planned: Planner, workspace: Workspace) -> Prepared:
        if self._tuner:
            prepared = self._tuner.tune(planned, self.options, workspace)
        else:
            prepared = planned(self.options)
        if (segment := prepared[0]).outputs:
            segment.program = Program(self.device, segment.blueprint.plan, self.weights)
        self.planned += 1
        return prepared


def _wide_nodes(body: Body) -> Iterator[str]:
    for node in body.nodes:
        if (operator := lookup(node.operator, node.opset)) and operator.wide:
            yield node.name
        for inner in node.attributes.values():
            if isinstance(inner, Body):
                yield from _wide_nodes(inner)


def _declared_habits(model: Model) -> Habits:
    habits = Habits()
    for port in model.inputs:
        if port.shape is None or port.containers:
            habits.open_axes[port.name] = None
        else:
            open_axes = ((i, n) for i, n in enumerate(port.shape) if not isinstance(n, int))
            habits.note(port.name, {i: name or (port.name, i) for i, name in open_axes})
    return habits
