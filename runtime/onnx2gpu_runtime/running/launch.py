"""A program bound to memory for one shape: what to record, and what the host writes and reads."""

import struct
from collections.abc import Container, Mapping, Sequence

import numpy as np

from ..errors import InputError
from ..plan import MAX_CONSTANTS, Array, Extents, Role, Status
from ..vulkan.buffers import Block, Region
from ..vulkan.commands import (
    BETWEEN_SHADERS,
    COPIES_TO_SHADERS,
    SHADERS_TO_COPIES,
    Commands,
    Stream,
)
from ..vulkan.vk import NULL, lib
from .areas import Area, Arrangement, Page
from .pacing import Step
from .program import Program

_STATUS = Area.STATUS, 0
_PACKERS = [struct.Struct(f"{count}i").pack for count in range(MAX_CONSTANTS + 1)]


class Launch:
    def __init__(
        self,
        program: Program,
        extents: Extents,
        arrangement: Arrangement,
        blocks: Mapping[Page, Block],
        arrays: Mapping[int, Region],
    ) -> None:
        """`arrays` holds the device arrays by buffer. They are not kept alive."""
        plan = self._plan = program.plan
        self._extents = extents
        self._arrangement = arrangement
        self._blocks = {page: blocks[page] for page in arrangement.sizes}
        self._resources = program.resources
        self.schedule = program.pacer.schedule(extents)

        spans = self._resources.spans.copy()
        handles = spans[:, 0].view(np.uint64)
        for page, buffers in arrangement.buffers.items():
            handles[buffers] = blocks[page].address
            spans[buffers, 1] = arrangement.offsets[page]
        for index, (block, offset) in arrays.items():
            handles[index], spans[index, 1] = block.address, offset
        apart = {part: blocks[page].address for part, page in arrangement.later_parts.items()}
        descriptors = self._resources.descriptors
        self._pool, self._sets = descriptors.create(spans, arrangement.nbytes, apart)

        self._written = self._regions(Area.STAGING) or self._regions(Area.INPUTS)
        self._inputs: list[Array | None] = [None] * len(plan.inputs)
        """Where each input goes, in the shape that it last had."""
        readback = self._regions(Area.READBACK)
        self.outputs = [
            self._view(index, readback[index], shape)
            if plan.buffers[index].role is Role.OUTPUT
            else None
            for index, shape in zip(plan.outputs, extents.output_shapes, strict=True)
        ]
        """Where each output appears, unless it stays on the device."""
        status_bytes = arrangement.sizes.get(_STATUS, 0)
        self.all_clear = bytes(status_bytes)
        self.status = blocks[_STATUS].view(0, status_bytes).data if status_bytes else b""

    def input(self, position: int, shape: tuple[int, ...]) -> Array:
        view = self._inputs[position]
        if view is None or view.shape != shape:
            index = self._plan.inputs[position]
            view = self._inputs[position] = self._view(index, self._written[index], shape)
        return view

    def reports(self) -> dict[int, tuple[int, ...]]:
        words = {
            index: struct.unpack_from(f"{len(Status)}i", self.status, offset)
            for index, (_, offset) in self._regions(Area.STATUS).items()
        }
        return {
            position: words[binding.buffer]
            for position, dispatch in enumerate(self._plan.dispatches)
            for binding in dispatch.bindings
            if any(words.get(binding.buffer, ()))
        }

    def record(self, stream: Stream, lent: Mapping[int, Region]) -> list[Commands]:
        """One for each submission. `lent` holds, by buffer, outputs that bypass `outputs`."""
        submissions, recorded = self.schedule.submissions, []
        inputs, slices = self._plan.inputs, [self._plan.inputs[i] for i in self._plan.slices]
        arrived: set[int] = set()
        for steps, count in zip(submissions, self.schedule.slices, strict=True):
            with stream.record() as commands:
                new = set(inputs).difference(arrived, slices[count:])
                self.record_uploads(commands, new)
                arrived |= new
                self.record_steps(commands, steps)
                if steps is submissions[-1] and (Area.OUTPUTS, 0) in self._blocks:
                    commands.barrier(SHADERS_TO_COPIES)
                    targets = {**self._regions(Area.READBACK), **lent}
                    for index, region in self._regions(Area.OUTPUTS).items():
                        commands.copy(targets[index], region, self._extents.nbytes[index])
            recorded.append(commands)
        return recorded

    def record_uploads(self, commands: Commands, only: Container[int] | None = None) -> None:
        """Of all staged inputs, or `only` those in some buffers."""
        staged = [x for x in self._regions(Area.STAGING).items() if only is None or x[0] in only]
        if staged:
            targets = self._regions(Area.INPUTS)
            for index, region in staged:
                commands.copy(targets[index], region, self._extents.nbytes[index])
            commands.barrier(COPIES_TO_SHADERS)

    def record_steps(self, commands: Commands, steps: Sequence[Step]) -> None:
        """All earlier work must be behind a barrier already."""
        raw, extents, calls = commands.raw, self._extents, self._resources.calls
        point, stage = lib.VK_PIPELINE_BIND_POINT_COMPUTE, lib.VK_SHADER_STAGE_COMPUTE_BIT
        bound = None
        for position, iteration, barrier, columns in steps:
            pipeline, layout = calls[position]
            if columns:
                pipeline = self._resources.with_base(position).handle.raw
            if barrier and bound is not None:
                lib.vkCmdPipelineBarrier(raw, *BETWEEN_SHADERS)
            if position != bound:
                bound, descriptors = position, self._sets + position
                lib.vkCmdBindPipeline(raw, point, pipeline)
                lib.vkCmdBindDescriptorSets(raw, point, layout, 0, 1, descriptors, 0, NULL)
            constants = extents.constants[position]
            if count := len(constants):
                pack = _PACKERS[count]
                words = pack(*constants[:-1], iteration) if iteration else pack(*constants)
                lib.vkCmdPushConstants(raw, layout, stage, 0, 4 * count, words)
            x, y = extents.groups[position]
            if columns:
                lib.vkCmdDispatchBase(raw, columns.start, 0, 0, len(columns), y, 1)
            else:
                lib.vkCmdDispatch(raw, x, y, 1)

    def _regions(self, area: Area) -> dict[int, Region]:
        offsets = self._arrangement.offsets
        return {
            index: Region(self._blocks[page], offset)
            for page, buffers in self._arrangement.buffers.items()
            if page[0] is area
            for index, offset in zip(buffers.tolist(), offsets[page].tolist(), strict=True)
        }

    def _view(self, index: int, region: Region, shape: tuple[int, ...]) -> Array:
        room = region.block.view(region.offset, self._extents.nbytes[index])
        try:
            return np.ndarray(shape, self._plan.buffers[index].dtype, room)
        except TypeError as error:
            raise InputError(f"an array of shape {shape} is larger than planned") from error
