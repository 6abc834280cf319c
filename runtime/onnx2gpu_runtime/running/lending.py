"""Lends callers the very memory that the device copies large outputs into.

That saves a copy on the host and its page faults. Memory is used again only once its array is
gone, and NumPy keeps an array for as long as any view of it.
"""

import itertools
import logging
import os
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..devices.device import Device
from ..errors import DeviceError
from ..memory.allocator import aligned
from ..memory.array_pool import size_class
from ..memory.host_pages import STEP_BYTES, import_pages
from ..plan import Array
from ..vulkan.buffers import Region
from .program import Program

SMALLEST_BYTES = 128 << 10
"""Smaller outputs are cheap to copy. This is more than shaders write to the host directly."""
MAX_BYTES = 512 << 20
"""What one workspace may have imported, lent or idle."""
MAX_BLOCKS = 4
"""For one output. A loop needs two, and a caller who keeps more results gets copies."""
_LEAST_CHARGE_BYTES = 2 << 20
"""Bounds the number of blocks too, as Vulkan promises only 4,096 allocations."""
_MAX_PATIENCE = 64

_log = logging.getLogger("onnx2gpu")
_serials = itertools.count()
_forks = 0


class Loan(NamedTuple):
    serial: int
    """Names its block in the key of a recording, and is never used for another."""
    region: Region
    array: Array


class _Lendable:
    def __init__(self, device: Device, nbytes: int) -> None:
        block, self._pages, self._start = import_pages(device.context, device.allocator, nbytes)
        device.transfers.poison(block)
        self._region = Region(block, 0)
        self._serial = next(_serials)
        self._borrower: weakref.ref[Array] | None = None

    def lend(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Loan | None:
        if self._borrower and self._borrower() is not None:
            return None
        array: Array = np.ndarray(shape, dtype, self._pages, self._start)
        self._borrower = weakref.ref(array)
        return Loan(self._serial, self._region, array)


@dataclass
class _Shelf:
    """The blocks of one output, all of the size class that it last had."""

    nbytes: int = 0
    patience: int = 2
    """How many calls in a row must have that class before an import seems worth its cost."""
    calls: int = 0
    room: int = MAX_BLOCKS
    blocks: list[_Lendable] = field(default_factory=list)

    def resized(self, nbytes: int) -> "_Shelf":
        wasted = bool(self.blocks)
        return _Shelf(nbytes, min(2 * self.patience, _MAX_PATIENCE) if wasted else self.patience)


class Lender:
    """Serves one workspace. Arrays outlive it as ordinary memory."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._shelves = weakref.WeakKeyDictionary[Program, dict[int, _Shelf]]()
        self._forks = _forks

    def lend(
        self, program: Program, index: int, nbytes: int, shape: tuple[int, ...]
    ) -> Loan | None:
        """An array for the output in buffer `index`, or None if that had better be copied."""
        if self._forks != _forks:
            # After a fork, the pages that the device writes may be the child's and not ours.
            self._forks = _forks
            self._shelves.clear()
        shelves = self._shelves.setdefault(program, {})
        shelf = shelves.get(index) or _Shelf()
        nbytes = aligned(size_class(nbytes), STEP_BYTES)
        if shelf.nbytes != nbytes:
            shelf = shelves[index] = shelf.resized(nbytes)
        shelf.calls += 1
        if shelf.calls <= shelf.patience:
            return None
        dtype = program.plan.buffers[index].dtype
        for block in shelf.blocks:
            if loan := block.lend(shape, dtype):
                return loan
        if len(shelf.blocks) < shelf.room and self._extend(shelf):
            return shelf.blocks[-1].lend(shape, dtype)
        shelf.room = len(shelf.blocks)
        return None

    def _extend(self, shelf: _Shelf) -> bool:
        held = sum(
            len(other.blocks) * max(other.nbytes, _LEAST_CHARGE_BYTES)
            for shelves in self._shelves.values()
            for other in shelves.values()
        )
        if not self._device.imports_pages or held + shelf.nbytes > MAX_BYTES:
            return False
        try:
            shelf.blocks.append(_Lendable(self._device, shelf.nbytes))
        except (DeviceError, OSError) as error:
            self._device.context.ensure_ready()
            _log.info("Outputs are copied on the host from now on: %s", error)
            self._device.imports_pages = False
        return self._device.imports_pages


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork)
