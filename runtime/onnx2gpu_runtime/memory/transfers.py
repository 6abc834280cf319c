"""Occasional copies and fills, outside the recorded commands of a run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .. import threads
from ..plan import Array
from ..vulkan.buffers import Block, Region
from ..vulkan.commands import Stream
from ..vulkan.context import Context
from ..vulkan.vk import lib
from .allocator import Allocator, MemoryUsage

_STAGING_BYTES = 4 << 20


class Transfers:
    """Any thread may use it. All arrays here are flat bytes."""

    def __init__(self, context: Context, allocator: Allocator) -> None:
        self._context = context
        self._allocator = allocator
        self._lock = context.user_lock()
        self._stream = Stream(context)
        self._staging: Block | None = None

    def write(self, target: Region, data: Array) -> None:
        if target.block.mapped is not None:
            target.block.view(target.offset, len(data))[:] = data
            return
        for start in range(0, len(data), _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            with self._staged() as staging, self._stream.once() as commands:
                staging.view(0, len(piece))[:] = piece
                there = Region(target.block, target.offset + start)
                commands.copy(there, Region(staging, 0), len(piece))

    def read(self, source: Region, data: Array) -> None:
        for start in range(0, len(data), _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            with self._staged() as staging:
                with self._stream.once() as commands:
                    there = Region(source.block, source.offset + start)
                    commands.copy(Region(staging, 0), there, len(piece))
                threads.copy(piece, staging.view(0, len(piece)))

    def copy(self, copies: Iterable[tuple[Region, Region, int]]) -> None:
        """Each is a target, a source and a number of bytes. No target overlaps another region."""
        self._context.ensure_ready()
        with self._lock, self._stream.once() as commands:
            for target, source, nbytes in copies:
                commands.copy(target, source, nbytes)

    def fill(self, block: Block, byte: int) -> None:
        if block.mapped is not None:
            block.mapped.fill(byte)
            return
        with self._lock, self._stream.once() as commands:
            lib.vkCmdFillBuffer(commands.raw, block.buffer, 0, block.nbytes, byte * 0x01010101)

    def poison(self, block: Block) -> None:
        """If tests ask for it, make reading what was never written give NaN or -1."""
        if os.environ.get("ONNX2GPU_POISON") == "1":
            self.fill(block, 0xFF)

    @contextmanager
    def _staged(self) -> Iterator[Block]:
        self._context.ensure_ready()  # After a fork, the lock may never be released.
        with self._lock:
            self._context.ensure_ready()
            if self._staging is None:
                self._staging = self._allocator.allocate(_STAGING_BYTES, MemoryUsage.HOST)
            yield self._staging
