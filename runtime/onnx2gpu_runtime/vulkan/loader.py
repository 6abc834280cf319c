"""Finds the Vulkan loader, and shows it the software driver if that is installed."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from ..errors import DeviceError
from . import software

_LIBRARIES = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
    ],
}
_EXTRA_DRIVERS = "VK_ADD_DRIVER_FILES"
_FIRST_WITH_EXTRA_DRIVERS = 1 << 22 | 3 << 12 | 207


def advice() -> str:
    """What to install on this platform to get a device."""
    if sys.platform == "darwin":
        return "Install MoltenVK and a loader: brew install molten-vk vulkan-loader"
    if sys.platform == "win32":
        return "Install the latest driver for your GPU, which includes Vulkan."
    text = (
        "Install a Vulkan loader (libvulkan1 or vulkan-loader) and your GPU's driver "
        "(NVIDIA's own, or mesa-vulkan-drivers for AMD and Intel)."
    )
    return f"{text} {software.advice()}" if software.available() else text


def declarations() -> Any:
    """The `vulkan` package's FFI object.

    Importing the package itself would open a loader of its own choice, or fail without one.
    """
    package = importlib.util.find_spec("vulkan")
    assert package and package.origin
    path = Path(package.origin).with_name("_vulkancache.py")
    spec = importlib.util.spec_from_file_location("vulkan._vulkancache", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


def open_library(ffi: Any) -> Any:
    """The system's loader, unless only the software driver's own can reach that driver."""
    bundled = software.loader()
    for name in _LIBRARIES.get(sys.platform, ["libvulkan.so.1"]):
        try:
            library = ffi.dlopen(name)
        except OSError:
            continue
        version = ffi.new("uint32_t *")
        library.vkEnumerateInstanceVersion(version)
        if version[0] >= _FIRST_WITH_EXTRA_DRIVERS or not bundled.exists():
            return library
    try:
        return ffi.dlopen(str(bundled))
    except OSError as error:
        raise DeviceError(f"no Vulkan loader was found. {advice()}") from error


def offer_software_driver() -> None:
    manifest = software.manifest()
    listed = [path for path in os.environ.get(_EXTRA_DRIVERS, "").split(os.pathsep) if path]
    if manifest.exists() and str(manifest) not in listed:
        # First, because it fails on older system libraries that another driver has loaded.
        os.environ[_EXTRA_DRIVERS] = os.pathsep.join([str(manifest), *listed])
