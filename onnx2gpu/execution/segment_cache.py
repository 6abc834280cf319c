"""Finds the variant that fits the values at hand, and has one made if there is none."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from onnx2gpu.execution.bodies import Bodies, Site
from onnx2gpu.execution.repairs import Failure
from onnx2gpu.execution.segment_compiler import SegmentCompiler
from onnx2gpu.execution.values import Value
from onnx2gpu.execution.variant import Prepared, Variant
from onnx2gpu.model import Model
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.devices.device import Device
from onnx2gpu_runtime.running.workspace import Workspace

MAX_VARIANTS = 32
"""How many plans are kept for one site in a model."""


class SegmentCache:
    """The plans that all calls of a session share. Only a call that needs a new one waits."""

    def __init__(self, model: Model, device: Device, options: Options, tune: bool) -> None:
        self.device, self.bodies = device, Bodies(model)
        self.compiler = SegmentCompiler(self.bodies, device, options, tune)
        self.calls = itertools.count()
        """Numbers the runs of random operators."""
        self.planned = 0
        """How many plans it has loaded, with those that it has dropped since."""
        self._variants: dict[Site, tuple[Variant, ...]] = defaultdict(tuple)
        """A decoder's steps first, since they have the least time to spare, and else the newest."""
        self._lock = threading.RLock()

    def kept(self) -> list[Variant]:
        return [variant for variants in list(self._variants.values()) for variant in variants]

    def prepare(self, site: Site, values: Mapping[str, Value], workspace: Workspace) -> Prepared:
        for variant in (tried := self._variants[site]):
            if prepared := variant.prepare(values):
                return prepared
        self.device.context.ensure_ready()  # After a fork, the lock may never be released.
        with self._lock:
            if self._variants[site] is not tried:  # Another call was first.
                return self.prepare(site, values, workspace)
            variant = self.compiler.variant(site, values, tried, workspace)
            kept = variant, *tried[: MAX_VARIANTS - 1]
            self._variants[site] = tuple(sorted(kept, key=lambda x: not x.grows))
            self.planned += 1
        prepared = variant.prepare(values)
        assert prepared, "a plan must pass its own guards"
        return prepared

    def repair(self, failed: Variant, failures: Iterable[Failure], tries: int) -> None:
        """Use float32 where a run failed from now on, and drop the plans that may not."""
        with self._lock:
            nodes = self.compiler.repairs.after_run(failures, tries)
            for site, variants in list(self._variants.items()):
                self._variants[site] = tuple(
                    x for x in variants if x is not failed and not _rounds(x, nodes)
                )


def _rounds(variant: Variant, nodes: Collection[str]) -> bool:
    narrow = set(nodes) - variant.segment.wide
    return any(not narrow.isdisjoint(dispatch.nodes) for dispatch in variant.plan.dispatches)
