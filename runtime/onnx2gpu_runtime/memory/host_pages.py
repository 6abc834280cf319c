"""Ordinary host memory that the device can copy into."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from ..errors import DeviceError
from ..vulkan import vk
from ..vulkan.adapter import HOST_IMPORT, Adapter
from ..vulkan.buffers import Block
from ..vulkan.context import Context
from ..vulkan.vk import CData, ffi, lib
from .allocator import Allocator, aligned
from .arrays import Pages

STEP_BYTES = 64 << 10
"""Imports start and end on multiples of this."""

_HUGE_PAGE_BYTES = 2 << 20
_HANDLE_TYPE = lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
_USAGE = lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_ORDINARY = (
    lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
    | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    | lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
)


def can_import(adapter: Adapter) -> bool:
    if sys.platform != "linux" or HOST_IMPORT not in adapter.extensions:
        return False
    question = vk.struct(
        "VkPhysicalDeviceExternalBufferInfo", usage=_USAGE, handleType=_HANDLE_TYPE
    )
    answer = vk.struct("VkExternalBufferProperties")
    lib.vkGetPhysicalDeviceExternalBufferProperties(adapter.raw, question, answer)
    features = answer.externalMemoryProperties.externalMemoryFeatures
    alignment = adapter.query("ExternalMemoryHostPropertiesEXT").minImportedHostPointerAlignment
    return bool(
        features & lib.VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT
        and not features & lib.VK_EXTERNAL_MEMORY_FEATURE_DEDICATED_ONLY_BIT
        and alignment <= STEP_BYTES
    )


def import_pages(context: Context, allocator: Allocator, nbytes: int) -> tuple[Block, Pages, int]:
    """A block over new pages, and where in them it starts. The pages can outlive the block."""
    pages = Pages(-1, nbytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    whole = np.frombuffer(pages, np.uint8)
    start = aligned(whole.ctypes.data, _HUGE_PAGE_BYTES) - whole.ctypes.data
    with suppress(OSError):  # The kernel may have been built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    mapped = whole[start : start + nbytes]
    mapped[:: mmap.PAGESIZE] = 0  # Until it is written, a page is the one that all zeros share.
    pointer = ffi.cast("void *", mapped.ctypes.data)

    external = vk.struct("VkExternalMemoryBufferCreateInfo", handleTypes=_HANDLE_TYPE)
    buffer = context.create("Buffer", pNext=external, size=nbytes, usage=_USAGE)
    info = vk.struct(
        "VkMemoryAllocateInfo",
        pNext=vk.struct(
            "VkImportMemoryHostPointerInfoEXT", handleType=_HANDLE_TYPE, pHostPointer=pointer
        ),
        allocationSize=nbytes,
        memoryTypeIndex=_memory_type(context, buffer, pointer, nbytes),
    )
    memory = allocator.back(buffer, info, nbytes, pages)
    pages.madvise(mmap.MADV_DOFORK)  # A driver may hide the pages that it pins from children.
    return Block(buffer, memory, nbytes, mapped), pages, start


def _memory_type(context: Context, buffer: vk.Handle, pointer: CData, nbytes: int) -> int:
    name = "vkGetMemoryHostPointerPropertiesEXT"
    describe = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(context.raw, name.encode()))
    offered = vk.struct("VkMemoryHostPointerPropertiesEXT")
    context.check(describe(context.raw, _HANDLE_TYPE, pointer, offered), "import host memory")
    needs = ffi.new("VkMemoryRequirements *")
    lib.vkGetBufferMemoryRequirements(context.raw, buffer.raw, needs)
    accepted = offered.memoryTypeBits & needs.memoryTypeBits if needs.size <= nbytes else 0
    memory = context.adapter.memory
    for index in range(memory.memoryTypeCount):
        flags = memory.memoryTypes[index].propertyFlags
        if accepted >> index & 1 and flags & ~lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT == _ORDINARY:
            return index
    raise DeviceError("cannot import host memory: no coherent, cached type of memory takes it")
