"""A program bound to memory for one shape: what to record, and what the host writes and reads."""

import struct
from collections.abc import Callable, Mapping

import numpy as np

from .areas import Area, Arrangement
from .commands import BETWEEN_SHADERS, COPIES_TO_SHADERS, SHADERS_TO_COPIES, Commands
from .errors import InputError
from .memory import Block, Region
from .plan import MAX_CONSTANTS, Array, Extents, Role, Status
from .program import Program
from .vk import NULL, lib

_PACKERS = [struct.Struct(f"{count}i").pack for count in range(MAX_CONSTANTS + 1)]


class Launch:
    def __init__(
        self,
        program: Program,
        extents: Extents,
        arrangement: Arrangement,
        blocks: Mapping[Area, Block],
        arrays: Mapping[int, Region],
    ) -> None:
        """`arrays` holds the device arrays by buffer. They are not kept alive."""
        plan = self._plan = program.plan
        self._extents = extents
        self._arrangement = arrangement
        self._blocks = {area: blocks[area] for area in arrangement.sizes}
        self._resources = program.resources

        spans = self._resources.spans.copy()
        handles = spans[:, 0].view(np.uint64)
        for area, buffers in arrangement.buffers.items():
            handles[buffers] = blocks[area].address
            spans[buffers, 1] = arrangement.offsets[area]
        for index, (block, offset) in arrays.items():
            handles[index], spans[index, 1] = block.address, offset
        self._pool, self._sets = self._resources.descriptors.create(spans, arrangement.nbytes)

        self._written = self._regions(Area.STAGING) or self._regions(Area.INPUTS)
        self.inputs: list[Array | None] = [None] * len(plan.inputs)
        """Where each input goes, in the shape that it last had."""
        readback = self._regions(Area.READBACK)
        self.outputs = [
            self._view(index, readback[index], shape)
            if plan.buffers[index].role is Role.OUTPUT
            else None
            for index, shape in zip(plan.outputs, extents.output_shapes, strict=True)
        ]
        """Where each output appears, unless it stays on the device."""
        status_bytes = arrangement.sizes.get(Area.STATUS, 0)
        self.all_clear = bytes(status_bytes)
        self.status = blocks[Area.STATUS].view(0, status_bytes).data if status_bytes else b""

    def shape_input(self, position: int, shape: tuple[int, ...]) -> Array:
        index = self._plan.inputs[position]
        view = self.inputs[position] = self._view(index, self._written[index], shape)
        return view

    def reports(self) -> dict[int, tuple[int, ...]]:
        words = {
            index: struct.unpack_from(f"{len(Status)}i", self.status, offset)
            for index, offset in self._arrangement.members(Area.STATUS).items()
        }
        return {
            position: words[binding.buffer]
            for position, dispatch in enumerate(self._plan.dispatches)
            for binding in dispatch.bindings
            if any(words.get(binding.buffer, ()))
        }

    def record(self, commands: Commands, lent: Mapping[int, Region]) -> None:
        """`lent` holds, by buffer, the outputs that go elsewhere than to `outputs`."""
        self.record_uploads(commands)
        self.record_dispatches(commands)
        if Area.OUTPUTS in self._blocks:
            commands.barrier(SHADERS_TO_COPIES)
            self._record_copies(commands, {**self._regions(Area.READBACK), **lent}, Area.OUTPUTS)

    def record_uploads(self, commands: Commands) -> None:
        if Area.STAGING in self._blocks:
            self._record_copies(commands, self._regions(Area.INPUTS), Area.STAGING)
            commands.barrier(COPIES_TO_SHADERS)

    def record_dispatches(
        self, commands: Commands, after_each: Callable[[], None] | None = None
    ) -> None:
        """With `after_each`, which must record a barrier, the plan's own are left out."""
        raw = commands.raw
        point, stage = lib.VK_PIPELINE_BIND_POINT_COMPUTE, lib.VK_SHADER_STAGE_COMPUTE_BIT
        calls = zip(
            self._resources.calls, self._extents.groups, self._extents.constants, strict=True
        )
        barrier_due = started = False
        for position, ((barrier, pipeline, layout), (x, y), constants) in enumerate(calls):
            barrier_due = started and (barrier_due or barrier)
            if not (x and y):
                continue
            if barrier_due and not after_each:
                lib.vkCmdPipelineBarrier(raw, *BETWEEN_SHADERS)
            barrier_due, started = False, True
            lib.vkCmdBindPipeline(raw, point, pipeline)
            lib.vkCmdBindDescriptorSets(raw, point, layout, 0, 1, self._sets + position, 0, NULL)
            if count := len(constants):
                words = _PACKERS[count](*constants)
                lib.vkCmdPushConstants(raw, layout, stage, 0, 4 * count, words)
            lib.vkCmdDispatch(raw, x, y, 1)
            for turn in range(1, self._extents.turns.get(position, 1)):
                lib.vkCmdPipelineBarrier(raw, *BETWEEN_SHADERS)
                lib.vkCmdPushConstants(raw, layout, stage, 4 * (count - 1), 4, _PACKERS[1](turn))
                lib.vkCmdDispatch(raw, x, y, 1)
            if after_each:
                after_each()

    def _record_copies(
        self, commands: Commands, targets: Mapping[int, Region], source: Area
    ) -> None:
        for index, region in self._regions(source).items():
            commands.copy(targets[index], region, self._extents.nbytes[index])

    def _regions(self, area: Area) -> dict[int, Region]:
        members = self._arrangement.members(area)
        return {index: Region(self._blocks[area], offset) for index, offset in members.items()}

    def _view(self, index: int, region: Region, shape: tuple[int, ...]) -> Array:
        room = region.block.view(region.offset, self._extents.nbytes[index])
        try:
            return np.ndarray(shape, self._plan.buffers[index].dtype, room)
        except TypeError as error:
            raise InputError(f"an array of shape {shape} is larger than planned") from error
