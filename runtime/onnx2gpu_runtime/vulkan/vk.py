"""Raw Vulkan through cffi, and the few helpers that make it safe to call."""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import DeviceError
from . import loader

CData = Any
"""A cffi pointer, array, structure or handle."""

ffi = loader.declarations()
lib = loader.open_library(ffi)
NULL = ffi.NULL

_STRUCTURE_TYPES = {
    name.removeprefix("VK_STRUCTURE_TYPE_").replace("_", ""): value
    for name, value in ffi.typeof("VkStructureType").relements.items()
}
_CAUSES = {
    lib.VK_ERROR_OUT_OF_HOST_MEMORY: "out of host memory",
    lib.VK_ERROR_OUT_OF_DEVICE_MEMORY: "out of device memory",
    lib.VK_ERROR_DEVICE_LOST: "the device was lost",
}


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


def holding(pointer: CData, referents: object) -> CData:
    """The same pointer, which now keeps `referents` alive."""
    return ffi.gc(pointer, lambda _: referents)


def struct(name: str, **fields: Any) -> CData:
    """A pointer to a new structure with its `sType` set, which keeps its fields' targets alive."""
    structure_type = _STRUCTURE_TYPES[name.removeprefix("Vk").upper()]
    return holding(ffi.new(f"{name} *", {"sType": structure_type, **fields}), fields)


def strings(texts: Iterable[str]) -> CData:
    items = [ffi.new("char[]", text.encode()) for text in texts]
    array = ffi.new("char *[]", items)
    return holding(array + 0, (array, items))


def text(characters: CData) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def address(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def check(result: int, action: str) -> None:
    if result < 0:
        cause = _CAUSES.get(result) or ffi.string(ffi.cast("VkResult", result))
        raise DeviceError(f"cannot {action}: {cause}")


def listing(function: CData, *arguments: CData, item: str) -> list[CData]:
    """Call a function that first counts its results and then fills an array with them."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0, f"list {item}")
    structure_type = _STRUCTURE_TYPES.get(item.removeprefix("Vk").upper())
    blank = [{"sType": structure_type}] * count[0] if structure_type else count[0]
    items = ffi.new(f"{item}[]", blank)
    if count[0]:
        check(function(*arguments, count, items) or 0, f"list {item}")
    return [ffi.new(f"{item} *", items[i])[0] for i in range(count[0])]  # Each owns its copy.


class Handle:
    """Owns a Vulkan object, which is destroyed with its last reference.

    What is left at exit is destroyed newest first, before the driver unloads. NVIDIA's
    crashes otherwise.
    """

    def __init__(self, raw: CData, destroy: Callable[[CData], None]) -> None:
        self.raw = raw
        self.process = os.getpid()
        weakref.finalize(self, _destroy, raw, destroy, self.process)


def _destroy(raw: CData, destroy: Callable[[CData], None], process: int) -> None:
    if process == os.getpid():  # A forked child must leave its parent's objects alone.
        destroy(raw)
