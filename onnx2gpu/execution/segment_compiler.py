"""Makes the variant for a call that has none: from the disk if it can, and else by compiling."""

import contextvars
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnx2gpu.execution.arguments import declared_habits
from onnx2gpu.execution.bodies import Bodies, Site
from onnx2gpu.execution.repairs import Repairs
from onnx2gpu.execution.segment import Segment
from onnx2gpu.execution.signature import ARRAYS
from onnx2gpu.execution.splitting import Trace, trace_segment
from onnx2gpu.execution.store import SegmentStore
from onnx2gpu.execution.tuning import Candidate, Tuned, Tuner
from onnx2gpu.execution.values import Value
from onnx2gpu.execution.variant import Variant
from onnx2gpu.graph import speculation
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.weights import NeedsFloat32, nodes_with_unfit_weights
from onnx2gpu_runtime.devices.device import Device
from onnx2gpu_runtime.running.program import Program
from onnx2gpu_runtime.running.weights import Weights
from onnx2gpu_runtime.running.workspace import Workspace

if TYPE_CHECKING:
    from onnx2gpu.compiler import Compilation

logger = logging.getLogger("onnx2gpu")

MAX_SIZED_VARIANTS = 3
"""Inside a loop or a branch, later plans than these serve inputs of any size."""
_SHAPES_LOGGED = 3


class SegmentCompiler:
    """It serves one call at a time."""

    def __init__(self, bodies: Bodies, device: Device, options: Options, tune: bool) -> None:
        self._bodies, self._device = bodies, device
        self.weights = Weights(device)
        self._habits = declared_habits(bodies.model)
        self.repairs = Repairs(bodies.model, replace(options, is_decoder=self._habits.is_decoder))
        self.observer: Callable[[Compilation], None] | None = None
        """If set, it is shown every compilation, and none is taken from the disk."""
        self._store = SegmentStore(bodies, tune)
        self._tuner = Tuner(device, self.weights) if tune else None

    def variant(
        self,
        site: Site,
        values: Mapping[str, Value],
        others: Sequence[Variant],
        workspace: Workspace,
    ) -> Variant:
        """`others` are those of the site so far, the newest first."""
        started, options = time.perf_counter(), self.repairs.options
        stored = None if self.observer else self._store.find(site, options, values)
        if stored and self._has_winning_tiles(stored):
            self.repairs.adopt(stored.wide, stored.half)
            variant = self._load(stored)
            logger.debug("Loaded a stored plan in %.2f s", time.perf_counter() - started)
        else:
            reason = _reason(site, values, others, len(self.repairs.repaired))
            logger.info("Compiling for %s", reason)
            context = contextvars.copy_context()
            context.run(speculation.broken.set, site[-1])
            variant = context.run(self._compile, site, values, others, workspace)
            self._store.save(site, options, variant.segment)
            count, seconds = len(variant.plan.dispatches), time.perf_counter() - started
            logger.info("Compiled %d dispatches in %.2f s, for %s", count, seconds, reason)
        for name, axes in variant.segment.open_axes.items():
            self._habits.note(name, axes)
        return variant

    def _has_winning_tiles(self, segment: Segment) -> bool:
        tuner = self._tuner
        return not tuner or all(tuner.winner(key) == tile for key, tile in segment.tuned.items())

    def _trace(self, site: Site, values: Mapping[str, Value], others: Sequence[Variant]) -> Trace:
        (body, start, *_), bodies = site, self._bodies
        # What the newest one pinned saves this trace from finding out again.
        pinned = others[0].signature.pinned if others else frozenset()
        last_uses, constant, habits = bodies.last_uses(body), bodies.constant, self._habits
        trace = trace_segment(body, start, last_uses, values, constant, habits, pinned)
        guard_volume = bodies.is_main(body) or len(others) < MAX_SIZED_VARIANTS
        trace.arguments.seal(guard_volume, is_first=start == 0)
        return trace

    def _compile(
        self,
        site: Site,
        values: Mapping[str, Value],
        others: Sequence[Variant],
        workspace: Workspace,
    ) -> Variant:
        # The compiler is slow to import, and a process that finds its plans stored has no need.
        from onnx2gpu.execution.assembly import assemble

        trace, on_host = self._trace(site, values, others), self._bodies.on_host(site[0])
        *_, batch, _ = site

        def compiled(tuned: Tuned) -> "tuple[Segment, Compilation]":
            options = replace(self.repairs.options, tuned=tuned)
            return assemble(trace, on_host, options, self._bodies.in_place(site), batch)

        def candidate(tuned: Tuned) -> Candidate:
            segment, compilation = compiled(tuned)
            prepared = Variant(segment).prepare(values)
            assert prepared
            variant, numbers, arguments = prepared
            choices = [x.choice if x else None for stage in compilation.stages for x, _ in stage]
            return Candidate(
                variant.plan, numbers.extents, variant.inputs(arguments, numbers), choices
            )

        while True:
            try:
                tuned = self._tuner.tune(candidate, workspace) if self._tuner else {}
                segment, compilation = compiled(tuned)
                variant = self._load(segment)
            except NeedsFloat32 as error:
                # Other plans stay, and so do their results' bits: their own weights did fit.
                unfit = nodes_with_unfit_weights(compiled({})[0].executable.plan)
                self.repairs.for_weights(unfit | {error.node})
            else:
                if self.observer:
                    self.observer(compilation)
                return variant

    def _load(self, segment: Segment) -> Variant:
        plan = segment.executable.plan
        return Variant(segment, Program(self._device, plan, self.weights) if plan.outputs else None)


def _reason(
    site: Site, values: Mapping[str, Value], others: Sequence[Variant], repaired: int
) -> str:
    body, start, *_, broken = site
    if speculation.FINITE in broken:
        cause = "NaN or infinity in the data"
    elif speculation.UNPADDED in broken and not others:
        cause = "sequences with padding"
    elif others:
        cause = "sizes or values that no plan serves"
    else:
        cause = "a first run" + f" with {repaired} nodes in float32" * bool(repaired)
    arrays = [(name, x) for name, x in values.items() if isinstance(x, ARRAYS) and name[0] != "\0"]
    shapes = ", ".join(f"{name!r} {list(x.shape)}" for name, x in arrays[:_SHAPES_LOGGED])
    return f"{cause}, from node {body.nodes[start].name!r} on" + f" ({shapes})" * bool(shapes)
