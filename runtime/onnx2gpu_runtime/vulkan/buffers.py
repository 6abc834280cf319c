"""A buffer with its memory, and a position in one."""

from typing import NamedTuple

from ..plan import Array
from . import vk


class Block:
    """One allocation, which is freed with its last reference."""

    def __init__(
        self, buffer: vk.Handle, memory: vk.Handle, nbytes: int, mapped: Array | None
    ) -> None:
        self._handles = buffer, memory
        self.buffer = buffer.raw
        self.address = vk.address(buffer.raw)
        """The buffer's handle as a number."""
        self.nbytes = nbytes
        self.mapped = mapped
        """The contents as bytes, if the host can reach them. Views keep the memory alive."""

    def view(self, offset: int, nbytes: int) -> Array:
        assert self.mapped is not None
        return self.mapped[offset : offset + nbytes]


class Region(NamedTuple):
    block: Block
    offset: int
