"""A plan made ready for one device: its pipelines built and its weights uploaded."""

import numpy as np

from .. import threads
from ..devices.device import Device
from ..errors import Error
from ..plan import Plan, Role, Weight
from ..vulkan.buffers import Region
from ..vulkan.descriptors import Descriptors
from ..vulkan.pipelines import Pipeline
from .pacing import Pacer
from .weights import Weights


class Resources:
    """What recordings of a program refer to, and so keep alive."""

    def __init__(
        self, device: Device, plan: Plan, pipelines: list[Pipeline], weights: dict[int, Region]
    ) -> None:
        self._device, self._plan = device, plan
        self._with_base: dict[int, Pipeline] = {}
        self.pipelines = pipelines
        self.weights = weights
        self.descriptors = Descriptors(device.context, plan, pipelines)
        self.calls = [(pipeline.handle.raw, pipeline.layout.pipeline.raw) for pipeline in pipelines]
        self.spans = np.zeros((len(plan.buffers), 2), np.int64)
        """The Vulkan buffer and the offset of each weight, and zeros for the other buffers."""
        for index, (block, offset) in weights.items():
            self.spans.view(np.uint64)[index] = block.address, offset

    def with_base(self, position: int) -> Pipeline:
        """The pipeline for the pieces of a dispatch, which few runs need."""
        if position not in self._with_base:
            shader = self._plan.dispatches[position].shader._replace(has_base=True)
            self._with_base.setdefault(position, *self._device.pipelines.get([shader]))
        return self._with_base[position]


class Program:
    """Any number of workspaces of its device may run it at once."""

    def __init__(self, device: Device, plan: Plan, weights: Weights) -> None:
        self.device = device
        self.plan = plan
        self.pacer = Pacer(plan, device.capabilities)
        self.by_role = {
            role: np.flatnonzero([buffer.role is role for buffer in plan.buffers]) for role in Role
        }
        """Indices into the plan's buffers."""
        cached_inputs = {position for caches in plan.caches for position in caches.inputs}
        cached_outputs = {position for caches in plan.caches for position in caches.outputs}
        self.updated_inputs = [position for position, _ in plan.updates]
        cached_inputs.update(self.updated_inputs)
        cached_outputs.update(position for _, position in plan.updates)
        self.plain_inputs = [i for i in range(len(plan.inputs)) if i not in cached_inputs]
        """Positions, of those that are no caches."""
        self.whole_inputs = [i for i in self.plain_inputs if i not in plan.slices]
        self.device_outputs = [
            (position, index)
            for position, index in enumerate(plan.outputs)
            if plan.buffers[index].role is Role.DEVICE_OUTPUT and position not in cached_outputs
        ]
        self.host_outputs = [
            (position, index)
            for position, index in enumerate(plan.outputs)
            if plan.buffers[index].role is Role.OUTPUT
        ]
        self.read_buffers = {
            binding.buffer
            for dispatch in plan.dispatches
            for binding in dispatch.bindings
            if binding.reads
        }

        needed: dict[int, Weight] = {
            index: buffer.weight for index, buffer in enumerate(plan.buffers) if buffer.weight
        }
        device.context.ensure_ready()
        uploaded: list[Region] = []
        with threads.meanwhile(lambda: uploaded.extend(weights.upload(list(needed.values()))), 1):
            pipelines = device.pipelines.get([dispatch.shader for dispatch in plan.dispatches])
        regions = dict(zip(needed, uploaded, strict=True))
        self._resources: Resources | None = Resources(device, plan, pipelines, regions)

    @property
    def resources(self) -> Resources:
        if self._resources is None:
            raise Error("the program is closed")
        return self._resources

    def close(self) -> None:
        """Let go of the pipelines and weights. A workspace's recordings keep theirs."""
        self._resources = None
