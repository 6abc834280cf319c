"""The memory of device arrays, kept by size for reuse."""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..plan import Array
from ..vulkan.buffers import Region
from ..vulkan.context import Context
from .allocator import Allocator, MemoryUsage, aligned
from .transfers import Copy, Transfers

_SMALLEST_BYTES = 256
"""No device demands a coarser alignment."""
_SLAB_BYTES = 1 << 20
_SLAB_SLOTS = 64
_IDLE_BYTES = 256 << 20
_serials = itertools.count()


class Slot(NamedTuple):
    serial: int
    """Never reused, so that a recording can name a slot without keeping it alive."""
    region: Region
    nbytes: int


def size_class(nbytes: int) -> int:
    """Round up by less than a quarter, to one of few sizes."""
    return aligned(nbytes or 1, max(_SMALLEST_BYTES, 1 << nbytes.bit_length() >> 3))


class ArrayPool:
    """Last in, first out, so that a loop meets the same few slots and reuses its recordings."""

    def __init__(self, context: Context, allocator: Allocator, transfers: Transfers) -> None:
        self._context = context
        self._allocator = allocator
        self._transfers = transfers
        # Re-entrant, because the garbage collector can give a slot back at any moment.
        self._lock = threading.RLock()
        self._idle: dict[int, list[Slot]] = {}
        self._idle_bytes = 0

    def take(self, nbytes: int) -> Slot:
        nbytes = size_class(nbytes)
        with self._lock:
            if idle := self._idle.get(nbytes):
                self._idle_bytes -= nbytes
                return idle.pop()
        # Small slots share a block, as allocations are slow and limited in number.
        count = max(1, min(_SLAB_SLOTS, _SLAB_BYTES // nbytes))
        block = self._allocator.allocate(count * nbytes, MemoryUsage.DEVICE)
        self._transfers.poison(block)
        slots = [Slot(next(_serials), Region(block, i * nbytes), nbytes) for i in range(count)]
        for slot in slots[1:]:
            self.give_back(slot)
        return slots[0]

    def take_all(self, sizes: Sequence[int]) -> list[Slot]:
        """The same slots are always dealt out alike, so that they find their recorded commands."""
        order = sorted(range(len(sizes)), key=sizes.__getitem__)
        taken = sorted(map(self.take, sizes), key=lambda slot: (slot.nbytes, slot.serial))
        return [slot for _, slot in sorted(zip(order, taken, strict=True))]

    def give_back(self, slot: Slot) -> None:
        if self._context.failure or slot.nbytes > _IDLE_BYTES:
            return
        with self._lock:
            if self._idle_bytes + slot.nbytes > _IDLE_BYTES:
                self.clear()
            self._idle.setdefault(slot.nbytes, []).append(slot)
            self._idle_bytes += slot.nbytes

    def clear(self) -> None:
        """Free the memory that no array is using."""
        with self._lock:
            self._idle_bytes = 0
            self._idle = {}

    def concatenate(
        self, parts: Sequence[Array | tuple[Slot, int]], into: Slot | None = None
    ) -> Slot:
        """A slot with all parts end to end. Each is an array, or a slot and its bytes in use."""
        self._context.ensure_ready()  # After a fork, the lock may never be released.
        sizes = [part[1] if isinstance(part, tuple) else part.nbytes for part in parts]
        slot = into or self.take(sum(sizes))
        block, offset = slot.region
        copies = []
        for part, nbytes in zip(parts, sizes, strict=True):
            if not isinstance(part, tuple):
                data = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
                self._transfers.write(Region(block, offset), data)
            elif nbytes:
                copies.append(
                    Copy(slot.region, part[0].region, offset - slot.region.offset, 0, nbytes)
                )
            offset += nbytes
        if copies:
            self._transfers.copy(copies)
        return slot

    def read(self, slot: Slot, data: Array) -> None:
        self._transfers.read(slot.region, data)

    def copy(self, copies: Sequence[tuple[Slot, Slot, Array, Array, int]]) -> None:
        """Each is a target, a source, the offsets of some spans in both, and their length."""
        self._transfers.copy(Copy(x[0].region, x[1].region, *x[2:]) for x in copies)
