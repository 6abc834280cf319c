"""Occasional copies and fills, outside the recorded commands of a run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from .. import threads
from ..plan import Array
from ..vulkan.buffers import Block, Region
from ..vulkan.commands import Stream
from ..vulkan.context import Context
from ..vulkan.vk import lib
from .allocator import Allocator, MemoryUsage

_STAGING_BYTES = 4 << 20


class Copy(NamedTuple):
    """Spans of one length, each at an offset in two regions."""

    target: Region
    source: Region
    target_offsets: "Array | int"
    source_offsets: "Array | int"
    nbytes: int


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

    def copy(self, copies: Iterable[Copy]) -> None:
        """No target overlaps another span."""
        self._context.ensure_ready()
        with self._lock, self._stream.once() as commands:
            for target, source, target_offsets, source_offsets, nbytes in copies:
                offsets = source.offset + source_offsets, target.offset + target_offsets
                spans = np.stack(np.broadcast_arrays(*offsets, nbytes), -1).reshape(-1, 3)
                if nbytes and len(spans):
                    commands.copy_spans(target.block, source.block, spans)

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
