"""The memory of a workspace, and where the buffers of one run lie in it."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from ..devices.device import Device
from ..memory.allocator import MemoryUsage, aligned
from ..plan import GRANULE, Array, Extents, Role
from ..vulkan.buffers import Block
from .program import Program

DIRECT_OUTPUT_BYTES = 64 << 10
"""Up to this size, a shader writing across the bus beats a barrier and a copy."""
_BLOCK_STEP_BYTES = 4 << 10
_GROWTH = 1.5


class Area(Enum):
    SCRATCH = auto()
    INPUTS = auto()
    STAGING = auto()
    """Where the host writes inputs if it cannot reach `INPUTS`."""
    OUTPUTS = auto()
    """Outputs that are copied to `READBACK` at the end."""
    READBACK = auto()
    COUNTERS = auto()
    STATUS = auto()


_USAGES = {
    Area.SCRATCH: MemoryUsage.DEVICE,
    Area.INPUTS: MemoryUsage.UPLOAD,
    Area.STAGING: MemoryUsage.HOST,
    Area.OUTPUTS: MemoryUsage.DEVICE,
    Area.READBACK: MemoryUsage.HOST,
    Area.COUNTERS: MemoryUsage.DEVICE,
    Area.STATUS: MemoryUsage.HOST,
}


class Arrangement:
    """The offsets of a run's buffers in their areas, and how large each area must be."""

    def __init__(self, program: Program, extents: Extents, host_inputs: Sequence[int]) -> None:
        device, roles = program.device, program.by_role
        self.nbytes = np.array(extents.nbytes, np.int64)
        self.buffers: dict[Area, Array] = {}
        self.offsets: dict[Area, Array] = {}
        self.sizes: dict[Area, int] = {}
        if len(scratch := roles[Role.SCRATCH]):
            self.buffers[Area.SCRATCH] = scratch
            self.offsets[Area.SCRATCH] = np.array(extents.offsets, np.int64)[scratch]
            self.sizes[Area.SCRATCH] = extents.arena_bytes

        outputs = roles[Role.OUTPUT]
        copied = [
            index
            for index in outputs.tolist()
            if extents.nbytes[index] > DIRECT_OUTPUT_BYTES or index in program.read_buffers
        ]
        alignment = device.capabilities.alignment
        # Where a buffer is in two areas, shaders see it in the later one.
        if not device.allocator.maps_uploads:
            self._line_up(Area.STAGING, host_inputs, alignment)
        self._line_up(Area.INPUTS, host_inputs, alignment)
        self._line_up(Area.READBACK, outputs, alignment)
        self._line_up(Area.OUTPUTS, copied, alignment)
        self._line_up(Area.COUNTERS, roles[Role.COUNTERS], alignment)
        # The host reads all of these after every run, so they lie as close as they can.
        tightest = max(GRANULE, device.context.adapter.limits.minStorageBufferOffsetAlignment)
        self._line_up(Area.STATUS, roles[Role.STATUS], tightest)

    def members(self, area: Area) -> dict[int, int]:
        """The offset of each buffer in an area, by its index."""
        if area not in self.buffers:
            return {}
        return dict(zip(self.buffers[area].tolist(), self.offsets[area].tolist(), strict=True))

    def _line_up(self, area: Area, buffers: Sequence[int] | Array, alignment: int) -> None:
        if len(buffers):
            self.buffers[area] = np.asarray(buffers)
            sizes = (self.nbytes[self.buffers[area]] + (alignment - 1)) & -alignment
            ends = sizes.cumsum()
            self.offsets[area] = ends - sizes
            self.sizes[area] = int(ends[-1])


class Areas:
    """One block for each area that has been needed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.blocks: dict[Area, Block] = {}

    def outgrown_by(self, arrangement: Arrangement) -> bool:
        """Whether making room would replace a block."""
        return any(block.nbytes < arrangement.sizes.get(a, 0) for a, block in self.blocks.items())

    def make_room(self, arrangement: Arrangement) -> None:
        allocator, transfers = self._device.allocator, self._device.transfers
        for area, needed in arrangement.sizes.items():
            present = self.blocks[area].nbytes if area in self.blocks else 0
            if present >= needed:
                continue
            self.blocks.pop(area, None)  # First, so that both need not fit at once.
            ample = min(int(present * _GROWTH), allocator.largest_block - _BLOCK_STEP_BYTES)
            block = allocator.allocate(
                aligned(max(needed, ample), _BLOCK_STEP_BYTES), _USAGES[area]
            )
            if area in (Area.COUNTERS, Area.STATUS):
                transfers.fill(block, 0)
            else:
                transfers.poison(block)
            self.blocks[area] = block

    def clear_status(self) -> None:
        if Area.STATUS in self.blocks:
            self._device.transfers.fill(self.blocks[Area.STATUS], 0)
