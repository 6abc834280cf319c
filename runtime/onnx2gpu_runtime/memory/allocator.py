"""Allocates device and host memory, each block under one buffer."""

from enum import Enum, auto
from functools import partial

import numpy as np

from ..errors import DeviceError
from ..vulkan import vk
from ..vulkan.buffers import Block
from ..vulkan.context import Context
from ..vulkan.vk import NULL, CData, ffi, lib

_LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPABLE = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


class MemoryUsage(Enum):
    DEVICE = auto()
    UPLOAD = auto()
    """On the device, and mapped if all of its main heap can be. Very slow for the host to read."""
    HOST = auto()
    """Always mapped, and cached where possible."""


def aligned(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment


class Allocator:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sizes: dict[object, int] = {}
        adapter = context.adapter
        self.largest_block: int = adapter.core_1_1.maxMemoryAllocationSize
        if adapter.has_1_3:
            largest_buffer = adapter.query("Maintenance4Properties").maxBufferSize
            self.largest_block = min(self.largest_block, largest_buffer)
        self._types = self._choose_types()
        self.maps_uploads = bool(
            self._flags(self._types[MemoryUsage.UPLOAD]) & _MAPPABLE == _MAPPABLE
        )

    @property
    def allocated_bytes(self) -> int:
        return sum(self._sizes.copy().values())

    def allocate(self, nbytes: int, usage: MemoryUsage) -> Block:
        context = self._context
        memory_type = self._types[usage]
        heap = context.adapter.memory.memoryTypes[memory_type].heapIndex
        limit = min(self.largest_block, context.adapter.memory.memoryHeaps[heap].size)
        action = f"allocate {nbytes:,} bytes"
        if nbytes > limit:
            raise DeviceError(f"cannot {action}: out of device memory (at most {limit:,} at once)")

        buffer, needs = self._create_buffer(nbytes)
        info = vk.struct(
            "VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=memory_type
        )
        memory = self.back(buffer, info, nbytes)

        mapped = None
        if usage is MemoryUsage.HOST or (usage is MemoryUsage.UPLOAD and self.maps_uploads):
            start = ffi.new("void **")
            context.check(lib.vkMapMemory(context.raw, memory.raw, 0, needs.size, 0, start), action)
            mapped = np.frombuffer(ffi.buffer(vk.holding(start[0], memory), nbytes), np.uint8)
        return Block(buffer, memory, nbytes, mapped)

    def back(self, buffer: vk.Handle, info: CData, nbytes: int, pages: object = None) -> vk.Handle:
        """Allocate and bind a buffer's memory. Imported `pages` are kept until it is freed."""
        context, action = self._context, f"allocate {nbytes:,} bytes"
        if len(self._sizes) >= (most := context.adapter.limits.maxMemoryAllocationCount):
            raise DeviceError(f"cannot {action}: out of device memory (at most {most:,} blocks)")
        raw = ffi.new("VkDeviceMemory *")
        context.check(lib.vkAllocateMemory(context.raw, info, NULL, raw), action)
        token = object()
        memory = context.own(raw[0], partial(self._free, token, pages))
        self._sizes[token] = nbytes
        context.check(lib.vkBindBufferMemory(context.raw, buffer.raw, memory.raw, 0), action)
        return memory

    def _free(self, token: object, pages: object, *arguments: CData) -> None:
        lib.vkFreeMemory(*arguments)
        self._sizes.pop(token, None)

    def _create_buffer(self, nbytes: int) -> tuple[vk.Handle, CData]:
        buffer = self._context.create("Buffer", size=nbytes, usage=_USAGE)
        needs = ffi.new("VkMemoryRequirements *")
        lib.vkGetBufferMemoryRequirements(self._context.raw, buffer.raw, needs)
        return buffer, needs

    def _flags(self, memory_type: int) -> int:
        return int(self._context.adapter.memory.memoryTypes[memory_type].propertyFlags)

    def _choose_types(self) -> dict[MemoryUsage, int]:
        """Buffers of one usage all accept the same types, and the driver lists the best first."""
        adapter = self._context.adapter
        accepted = self._create_buffer(1)[1].memoryTypeBits
        ordinary = [
            index
            for index in range(adapter.memory.memoryTypeCount)
            if accepted >> index & 1 and not self._flags(index) & ~(_LOCAL | _MAPPABLE | _CACHED)
        ]

        def having(flags: int) -> list[int]:
            return [index for index in ordinary if self._flags(index) & flags == flags]

        heap = adapter.main_heap()
        main = [i for i in ordinary if adapter.memory.memoryTypes[i].heapIndex == heap]
        device = (main or having(_LOCAL))[0]
        return {
            MemoryUsage.DEVICE: device,
            MemoryUsage.UPLOAD: next((i for i in having(_MAPPABLE) if i in main), device),
            MemoryUsage.HOST: (having(_MAPPABLE | _CACHED) or having(_MAPPABLE))[0],
        }
