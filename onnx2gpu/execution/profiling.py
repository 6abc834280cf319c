"""What the dispatches of a call do and take, and a trace of that for Perfetto."""

import json
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from onnx2gpu.execution.values import Data
from onnx2gpu.files import StrPath, atomic_write
from onnx2gpu_runtime.plan import Extents, Role

if TYPE_CHECKING:
    from onnx2gpu.execution.variant import Variant
    from onnx2gpu_runtime.running.workspace import Workspace

_ACTIVATIONS = (Role.INPUT, Role.OUTPUT, Role.DEVICE_OUTPUT, Role.SCRATCH)
_HOST, _DEVICE = 1, 2
"""The trace's two processes."""


@dataclass(frozen=True)
class Dispatch:
    """One run of one shader."""

    kernel: str
    """The shader's family, such as "matmul"."""
    nodes: tuple[str, ...]
    """The model's nodes that are fused into it."""
    reads: tuple[str, ...]
    """The packings of the tensors that it reads, weights aside."""
    writes: tuple[str, ...]
    nbytes: int
    """The size of all the buffers that it uses."""
    operations: int
    """Multiplications and additions of products and windows."""
    seconds: float
    """Its median time on the device when nothing overlaps it, or 0 if it was not timed."""


@dataclass
class Profile:
    """One call, as the device sees it."""

    dispatches: list[Dispatch] = field(default_factory=list)
    """In the order that they ran, and so once for each turn of a loop."""
    submissions: int = 0
    """How often the host waits for the device."""
    weight_bytes: int = 0
    scratch_bytes: int = 0
    """The device memory that intermediate tensors share."""


class Profiler:
    """A `runner.Launcher` that fills in a `Profile`."""

    def __init__(self, repeats: int) -> None:
        self.profile, self._repeats = Profile(), repeats

    def __call__(
        self, workspace: "Workspace", variant: "Variant", extents: Extents, inputs: Sequence[Data]
    ) -> Sequence[Data]:
        program, profile = variant.program, self.profile
        assert program
        # First, so that a run which reports and is done again does not count.
        outputs = workspace.run(program, extents, inputs)
        plan, layouts = program.plan, variant.segment.executable.layouts
        if self._repeats:
            times = workspace.profile(program, extents, inputs, self._repeats)
        else:
            times = [0.0] * len(plan.dispatches)
        for number, (dispatch, seconds) in enumerate(zip(plan.dispatches, times, strict=True)):
            used = [x for x in dispatch.bindings if plan.buffers[x.buffer].role in _ACTIVATIONS]
            # What is both read and written is the dispatch's own work space.
            reads = {layouts[x.buffer] for x in used if not x.writes}
            writes = {layouts[x.buffer] for x in used if not x.reads}
            described = Dispatch(
                dispatch.kernel,
                dispatch.nodes,
                tuple(sorted(reads)),
                tuple(sorted(writes)),
                sum(extents.nbytes[x.buffer] for x in dispatch.bindings if not x.part),
                extents.operations.get(number, 0),
                seconds,
            )
            profile.dispatches.append(described)
        profile.submissions += len(program.pacer.schedule(extents).submissions)
        profile.scratch_bytes = max(profile.scratch_bytes, extents.arena_bytes)
        return outputs


class Timeline:
    """Events in the JSON trace format that Perfetto opens. Times are `time.perf_counter`'s."""

    def __init__(self) -> None:
        self.origin = time.perf_counter()
        self._events: list[dict[str, Any]] = []

    def add_call(self, start: float, seconds: float) -> None:
        where = {"cat": "Session", "pid": _HOST, "tid": threading.get_native_id()}
        self._add("model_run", start, seconds, where)

    def add_dispatches(self, start: float, profile: Profile) -> None:
        """Lay them end to end."""
        for dispatch in profile.dispatches:
            where = {"cat": "Node", "pid": _DEVICE, "tid": 0, "args": asdict(dispatch)}
            self._add(", ".join(dispatch.nodes) or dispatch.kernel, start, dispatch.seconds, where)
            start += dispatch.seconds

    def write(self, path: StrPath) -> None:
        with atomic_write(path) as file:
            file.write(json.dumps(self._events).encode())

    def _add(self, name: str, start: float, seconds: float, where: dict[str, Any]) -> None:
        # Whole nanoseconds, or rounding could make neighbours overlap, which Perfetto drops.
        begin, end = (round((t - self.origin) * 1e9) for t in (start, start + seconds))
        times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
        self._events.append({"name": name, "ph": "X", **times, **where})
