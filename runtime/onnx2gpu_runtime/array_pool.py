"""The memory of device arrays, kept by size for reuse."""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .arrays import DeviceArray
from .context import Context
from .errors import InputError
from .memory import Allocator, Place, Region, aligned
from .plan import Array
from .transfers import Transfers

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
        block = self._allocator.allocate(count * nbytes, Place.DEVICE)
        self._transfers.poison(block)
        slots = [Slot(next(_serials), Region(block, i * nbytes), nbytes) for i in range(count)]
        for slot in slots[1:]:
            self.give_back(slot)
        return slots[0]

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

    def join(self, parts: Sequence[Array | DeviceArray], shape: tuple[int, ...]) -> DeviceArray:
        """A new array with the elements of all parts, end to end. They have one type."""
        self._context.ensure_ready()  # After a fork, the lock may never be released.
        joined = DeviceArray(self, self.take(sum(x.nbytes for x in parts)), shape, parts[0].dtype)
        block, offset = joined.slot.region
        copies = []
        for part in parts:
            if not isinstance(part, DeviceArray):
                data = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
                self._transfers.write(Region(block, offset), data)
            elif part.pool is not self:
                raise InputError("an input is on another device: pass its numpy() instead")
            elif part.nbytes:
                copies.append((Region(block, offset), part.slot.region, part.nbytes))
            offset += part.nbytes
        if copies:
            self._transfers.copy(copies)
        return joined

    def read(self, slot: Slot, data: Array) -> None:
        self._transfers.read(slot.region, data)
