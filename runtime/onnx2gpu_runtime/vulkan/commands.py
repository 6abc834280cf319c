"""Command buffers: recording them, submitting them and waiting for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np

from ..plan import Array
from . import vk
from .buffers import Block, Region
from .context import Context
from .vk import NULL, CData, ffi, lib

_POLL_SECONDS = 0.005
"""Polling notices the end some 25 microseconds sooner than blocking does."""
_BLOCK_NANOSECONDS = 50_000_000
"""Python handles Ctrl-C only between waits."""

_COMPUTE = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_TRANSFER = lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = lib.VK_ACCESS_TRANSFER_READ_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT
_ACCESS = {
    _COMPUTE: _SHADER_ACCESS,
    _TRANSFER: _TRANSFER_ACCESS,
    lib.VK_PIPELINE_STAGE_HOST_BIT: lib.VK_ACCESS_HOST_READ_BIT | lib.VK_ACCESS_HOST_WRITE_BIT,
}


def _barrier(before: int, after: int) -> tuple[CData, ...]:
    """The arguments of `vkCmdPipelineBarrier` for one global memory barrier between stages."""
    source, target = (
        sum(access for stage, access in _ACCESS.items() if stage & stages)
        for stages in (before, after)
    )
    memory = vk.struct("VkMemoryBarrier", srcAccessMask=source, dstAccessMask=target)
    return before, after, 0, 1, memory, 0, NULL, 0, NULL


BETWEEN_SHADERS = _barrier(_COMPUTE, _COMPUTE)
COPIES_TO_SHADERS = _barrier(_TRANSFER, _COMPUTE)
SHADERS_TO_COPIES = _barrier(_COMPUTE, _TRANSFER)
_CLOSING = _barrier(_COMPUTE | _TRANSFER, sum(_ACCESS))
"""Shows all that a command buffer wrote to the host and to later submissions."""
_BEGIN = vk.struct("VkCommandBufferBeginInfo")

_reset_fences = lib.vkResetFences
_queue_submit = lib.vkQueueSubmit
_fence_status = lib.vkGetFenceStatus
_NOT_READY = lib.VK_NOT_READY


class Commands:
    """A command buffer, which lasts as long as its stream."""

    def __init__(self, buffers: CData) -> None:
        self.raw = buffers[0]
        self.submission = vk.struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=buffers)

    def barrier(self, arguments: tuple[CData, ...]) -> None:
        lib.vkCmdPipelineBarrier(self.raw, *arguments)

    def copy(self, target: Region, source: Region, nbytes: int) -> None:
        span = ffi.new("VkBufferCopy *", (source.offset, target.offset, nbytes))
        lib.vkCmdCopyBuffer(self.raw, source.block.buffer, target.block.buffer, 1, span)

    def copy_spans(self, target: Block, source: Block, spans: Array) -> None:
        """Each row of `spans` is an offset in the source, one in the target, and a byte count."""
        rows = np.ascontiguousarray(spans, np.uint64)
        pointer = ffi.from_buffer("VkBufferCopy[]", rows)
        lib.vkCmdCopyBuffer(self.raw, source.buffer, target.buffer, len(rows), pointer)


class Stream:
    """Runs command buffers one at a time, for one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pool = context.create(
            "CommandPool",
            flags=lib.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=context.adapter.queue_family,
        )
        self._fence = context.create("Fence")
        self._fences = ffi.new("VkFence[]", [self._fence.raw])
        self._spare: list[Commands] = []
        # A software device needs the core that polling would take.
        software = context.adapter.properties.deviceType == lib.VK_PHYSICAL_DEVICE_TYPE_CPU
        self._poll_seconds = 0.0 if software else _POLL_SECONDS

    @contextmanager
    def record(self) -> Iterator[Commands]:
        """Fill a command buffer, which is the caller's until it is recycled."""
        commands = self._spare.pop() if self._spare else self._allocate()
        self._context.check(lib.vkBeginCommandBuffer(commands.raw, _BEGIN), "record commands")
        try:
            yield commands
        except BaseException:
            lib.vkResetCommandBuffer(commands.raw, 0)
            self.recycle(commands)
            raise
        commands.barrier(_CLOSING)
        self._context.check(lib.vkEndCommandBuffer(commands.raw), "record commands")

    def recycle(self, commands: Commands) -> None:
        self._spare.append(commands)

    @contextmanager
    def once(self) -> Iterator[Commands]:
        """Fill a command buffer, then run it and wait."""
        self._context.ensure_ready()
        with self.record() as commands:
            yield commands
        try:
            self.run(commands)
        finally:
            self.recycle(commands)

    def submit(self, commands: Commands) -> None:
        """Without waiting. The next `run` waits for it too, and until then it is unsettled."""
        context = self._context
        with context.queue_lock:
            result = _queue_submit(context.queue, 1, commands.submission, NULL)
        context.check(result, "run on the device")

    def run(self, commands: Commands, meanwhile: Callable[[], object] | None = None) -> None:
        """Submit, call `meanwhile`, and wait. The context must be ready."""
        context = self._context
        device, fence = context.raw, self._fence.raw
        try:
            result = _reset_fences(device, 1, self._fences)
            if not result:
                with context.queue_lock:
                    result = _queue_submit(context.queue, 1, commands.submission, fence)
            if not result:
                if meanwhile:
                    meanwhile()
                deadline = perf_counter() + self._poll_seconds
                while (result := _fence_status(device, fence)) == _NOT_READY:
                    if perf_counter() > deadline:
                        result = self._block()
                        break
            if result:
                context.check(result, "run on the device")
        except BaseException:
            context.unsettled = True
            raise

    def _block(self) -> int:
        result: int = lib.VK_TIMEOUT
        while result == lib.VK_TIMEOUT:
            result = lib.vkWaitForFences(self._context.raw, 1, self._fences, 1, _BLOCK_NANOSECONDS)
        return result

    def _allocate(self) -> Commands:
        info = vk.struct(
            "VkCommandBufferAllocateInfo", commandPool=self._pool.raw, commandBufferCount=1
        )
        buffers = ffi.new("VkCommandBuffer[1]")
        result = lib.vkAllocateCommandBuffers(self._context.raw, info, buffers)
        self._context.check(result, "allocate a command buffer")
        return Commands(buffers)
