"""Runs calls of a model, from any number of threads."""

from functools import lru_cache, partial

import numpy as np

from onnx2gpu.execution.blame import IndexOutOfRange, explained
from onnx2gpu.execution.runner import Launcher, Runner
from onnx2gpu.execution.segment_cache import SegmentCache
from onnx2gpu.execution.streaming import is_streaming
from onnx2gpu.execution.values import SharedList, Value
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.importer.tracer import NodeError
from onnx2gpu.model import Body, Model
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.devices.device import Device
from onnx2gpu_runtime.memory.arrays import empty
from onnx2gpu_runtime.plan import Array
from onnx2gpu_runtime.running.workspace import Workspace

LEAST_BATCH_BYTES = 2 << 20
"""The upload of a smaller input is too short to hide."""


class Executor:
    """Calls share plans and weights, and each borrows a workspace of its own."""

    def __init__(self, model: Model, device: Device, options: Options, tune: bool) -> None:
        self.model, self.device = model, device
        self.segments = SegmentCache(model, device, options, tune)
        self.empty = lru_cache(partial(empty, device.arrays))
        """For results without elements, of which a merged decoder has many for each token."""
        self._idle: list[Runner] = []

    def run(
        self,
        body: Body,
        feed: dict[str, Value],
        overridden: frozenset[str],
        launcher: Launcher | None,
    ) -> list[Value]:
        """Run the model's body or a `Bodies.selection` of it.

        `overridden` names the initializers in `feed`.
        """
        runner = self._borrow()
        try:
            runner.overridden, runner.launcher = overridden, launcher
            results = runner.run_nodes(body, feed.copy(), _large_batch(feed))
        except (NodeError, IndexOutOfRange) as error:
            raise explained(error, self.model, feed) from None
        finally:
            runner.launcher = None
            self._idle.append(runner)
        if SharedList in map(type, results):
            return [list(x) if isinstance(x, SharedList) else x for x in results]
        return results

    def array(self, constant: Tensor) -> Array:
        """The data of a result that does not depend on the inputs. It must not be written to."""
        runner = self._borrow()
        try:
            return runner.array(constant)
        finally:
            self._idle.append(runner)

    def _borrow(self) -> Runner:
        try:
            return self._idle.pop()
        except IndexError:
            return Runner(self.segments, Workspace(self.device))


def _large_batch(feed: dict[str, Value]) -> str | None:
    """The largest that the host must upload, unless other calls keep the device busy meanwhile."""
    largest, nbytes = None, LEAST_BATCH_BYTES
    for name, x in feed.items():
        if type(x) is np.ndarray and x.nbytes > nbytes and x.ndim and len(x) > 1:
            largest, nbytes = name, x.nbytes
    return None if is_streaming.get() else largest
