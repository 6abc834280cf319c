"""Lists the devices that can run plans, best first."""

import functools
import os
import threading
from dataclasses import dataclass
from typing import Literal

from ..capabilities import Capabilities
from ..errors import DeviceError
from ..vulkan import loader, vk
from ..vulkan.adapter import API_VERSION, MINIMUM, Adapter
from ..vulkan.vk import NULL, ffi, lib
from . import features, survey

Kind = Literal["discrete", "integrated", "virtual", "software"]

_KINDS: dict[int, Kind] = {
    lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    lib.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    lib.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    lib.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
"""In order of preference."""
_PORTABILITY = "VK_KHR_portability_enumeration"
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # Or else a child could inherit it held.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    """Its rank: 0 is the default device."""
    name: str
    kind: Kind
    driver: str
    api_version: str
    memory_bytes: int
    capabilities: Capabilities


def devices() -> list[DeviceInfo]:
    """The usable devices, best first. Raises `DeviceError` if there is none."""
    return [info for info, _ in adapters()]


def adapters() -> list[tuple[DeviceInfo, Adapter]]:
    with _lock:
        return _discover()


@functools.cache
def _discover() -> list[tuple[DeviceInfo, Adapter]]:
    instance = _create_instance()
    try:
        handles = vk.listing(lib.vkEnumeratePhysicalDevices, instance.raw, item="VkPhysicalDevice")
    except DeviceError as error:  # Some drivers fail when they find none of their hardware.
        raise DeviceError(f"no Vulkan device was found. {loader.advice()}") from error
    found = [Adapter(instance, handle) for handle in handles]
    records = {adapter: survey.capabilities(adapter) for adapter in found if adapter.usable}
    if not records:
        names = ", ".join(adapter.name for adapter in found) or "none"
        raise DeviceError(f"no device offers {MINIMUM} (found: {names}). {loader.advice()}")

    order = list(_KINDS.values())
    ranked = sorted(records, key=lambda a: (order.index(_kind(a)), records[a].matrix is None))
    disabled = features.disabled_by_user()
    return [
        (_describe(index, adapter, features.without(records[adapter], *disabled)), adapter)
        for index, adapter in enumerate(_distinct(ranked))
    ]


def _create_instance() -> vk.Handle:
    loader.offer_software_driver()
    offered = vk.listing(
        lib.vkEnumerateInstanceExtensionProperties, NULL, item="VkExtensionProperties"
    )
    extensions = {vk.text(extension.extensionName) for extension in offered} & {_PORTABILITY}
    info = vk.struct(
        "VkInstanceCreateInfo",
        flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=vk.struct(
            "VkApplicationInfo", pEngineName=ffi.new("char[]", b"onnx2gpu"), apiVersion=API_VERSION
        ),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=vk.strings(extensions),
    )
    instance = ffi.new("VkInstance *")
    result = lib.vkCreateInstance(info, NULL, instance)
    if result == lib.VK_ERROR_INCOMPATIBLE_DRIVER:
        raise DeviceError(f"no Vulkan driver was found. {loader.advice()}")
    vk.check(result, "start Vulkan")
    return vk.Handle(instance[0], lambda raw: lib.vkDestroyInstance(raw, NULL))


def _distinct(ranked: list[Adapter]) -> list[Adapter]:
    """Keep the best entry of a GPU that several drivers list."""
    best: dict[object, Adapter] = {}
    for adapter in ranked:
        # MoltenVK can give different GPUs the same UUID.
        reliable = adapter.core_1_2.driverID != lib.VK_DRIVER_ID_MOLTENVK
        best.setdefault(bytes(adapter.core_1_1.deviceUUID) if reliable else adapter, adapter)
    return list(best.values())


def _kind(adapter: Adapter) -> Kind:
    return _KINDS.get(adapter.properties.deviceType, "virtual")


def _describe(index: int, adapter: Adapter, capabilities: Capabilities) -> DeviceInfo:
    version = adapter.properties.apiVersion
    return DeviceInfo(
        index=index,
        name=adapter.name,
        kind=_kind(adapter),
        driver=f"{vk.text(adapter.core_1_2.driverName)} {vk.text(adapter.core_1_2.driverInfo)}",
        api_version=f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}",
        memory_bytes=adapter.memory.memoryHeaps[adapter.main_heap()].size,
        capabilities=capabilities,
    )
