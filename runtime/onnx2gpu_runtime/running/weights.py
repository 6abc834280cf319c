"""The constants of one Session, on its device."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from .. import threads
from ..devices.device import Device
from ..memory.allocator import MemoryUsage, aligned
from ..memory.transfers import Transfers
from ..plan import Weight
from ..vulkan.buffers import Region

_SMALLEST_BLOCK_BYTES = 64 << 10
_LARGEST_BLOCK_BYTES = 256 << 20
"""Only a weight that is larger by itself gets a larger block."""
_PACKING_THREADS = min(threads.CORES, 4)
"""Each holds one packed weight at a time, which bounds the host's memory."""


class Weights:
    """Uploads each weight once, however many programs use it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = device.context.user_lock()
        self._regions: dict[str, Region] = {}
        self._free: Region | None = None
        """The unused end of the newest block."""
        self.nbytes = 0
        """The sum of the uploaded weights' sizes."""

    def upload(self, weights: Sequence[Weight]) -> list[Region]:
        """Where each weight lies, after uploading those that are new."""
        self._device.context.ensure_ready()
        known = self._regions
        if all(weight.key in known for weight in weights):  # Without waiting for other uploads.
            return [known[weight.key] for weight in weights]
        with self._lock:
            new = list({w.key: w for w in weights if w.key not in self._regions}.values())
            regions, free = self._reserve(new)
            # Not the device's own, which calls under way need for their device arrays.
            transfers = Transfers(self._device.context, self._device.allocator)
            threads.in_parallel(
                partial(_write, transfers), zip(new, regions, strict=True), _PACKING_THREADS
            )
            # Only now, so that a failure leaves nothing half-written behind.
            self._regions.update(zip((weight.key for weight in new), regions, strict=True))
            self._free = free
            self.nbytes += sum(weight.nbytes for weight in new)
            return [self._regions[weight.key] for weight in weights]

    def close(self) -> None:
        """Let go of the memory, which is freed once no program or workspace uses it."""
        self._regions, self._free, self.nbytes = {}, None, 0

    def _reserve(self, weights: list[Weight]) -> tuple[list[Region], Region | None]:
        sizes = [aligned(w.nbytes, self._device.capabilities.alignment) for w in weights]
        regions, free = [], self._free
        for index, size in enumerate(sizes):
            if free is None or free.offset + size > free.block.nbytes:
                nbytes = max(_SMALLEST_BLOCK_BYTES, _block_bytes(sizes[index:]))
                free = Region(self._device.allocator.allocate(nbytes, MemoryUsage.UPLOAD), 0)
            regions.append(free)
            free = Region(free.block, free.offset + size)
        return regions, free


def _write(transfers: Transfers, job: tuple[Weight, Region]) -> None:
    weight, region = job
    data = weight.pack().reshape(-1).view(np.uint8)
    assert len(data) <= weight.nbytes, f"the weight {weight.key!r} outgrew its stated size"
    transfers.write(region, data)
    padding = np.zeros(weight.nbytes - len(data), np.uint8)
    transfers.write(Region(region.block, region.offset + len(data)), padding)


def _block_bytes(sizes: list[int]) -> int:
    """Room for the first of `sizes`, and exactly for as many more as a block should hold."""
    total = sizes[0]
    for size in sizes[1:]:
        if total + size > _LARGEST_BLOCK_BYTES:
            break
        total += size
    return total
