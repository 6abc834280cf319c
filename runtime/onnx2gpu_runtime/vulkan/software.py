"""Installs lavapipe, a Vulkan driver that runs on the CPU, into the user's cache."""

import ctypes
import platform
import sys
from pathlib import Path

import platformdirs

from ..errors import DeviceError

PACKAGES = ("mesa-lavapipe >=26", "libvulkan-loader")
VALIDATION_PACKAGE = "vulkan-validation-layers"
COMMAND = "onnx2gpu devices --install-software"


def prefix() -> Path:
    """The folder that holds the driver, whether or not it is installed."""
    return platformdirs.user_cache_path("onnx2gpu", appauthor=False) / "software"


def available() -> bool:
    """Whether the driver is built for this platform."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


def loader() -> Path:
    return prefix() / "lib" / "libvulkan.so.1"


def manifest() -> Path:
    """The file that introduces the driver to a Vulkan loader."""
    return prefix() / "share" / "vulkan" / "icd.d" / "lvp_icd.x86_64.json"


def layers() -> Path:
    """The folder in which a loader finds the validation layers."""
    return prefix() / "share" / "vulkan" / "explicit_layer.d"


def advice() -> str:
    """How to get the driver, or why the installed one cannot be loaded."""
    if not manifest().exists():
        return f"To run without a GPU: {COMMAND}"
    library = prefix() / "lib"
    try:
        ctypes.CDLL(str(library / "libvulkan_lvp.so"))
    except OSError as error:
        # NumPy has loaded the system's C++ library by now, which may be too old for it.
        preload = f"LD_PRELOAD={library / 'libstdc++.so.6'}"
        return f"The software driver does not load ({error}). Try setting {preload}"
    return "The software driver is installed, but VK_DRIVER_FILES or VK_ICD_FILENAMES may hide it."


def install(validation: bool = False) -> Path:
    """Fetch the driver from conda-forge unless it is there already, and return its folder.

    It is found from then on, except by a process that has already listed its devices.
    With `validation`, the Vulkan validation layers come too.
    """
    if not available():
        raise DeviceError("the software driver is built for Linux on x86-64 only")
    wanted = [loader(), manifest()]
    packages = list(PACKAGES)
    if validation:
        wanted.append(layers() / "VkLayer_khronos_validation.json")
        packages.append(VALIDATION_PACKAGE)
    if not all(path.exists() for path in wanted):
        _fetch(packages)
    return prefix()


def _fetch(packages: list[str]) -> None:
    # Every process that opens a device imports this module, and few of them install.
    import asyncio

    try:
        import rattler
    except ImportError as error:
        raise DeviceError(
            "installing the software driver needs: pip install 'onnx2gpu[software]'"
        ) from error

    async def fetch() -> None:
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=system)
        await rattler.install(records, prefix(), show_progress=False)

    try:
        asyncio.run(fetch())
    except Exception as error:  # Rattler's exceptions share no narrower base.
        raise DeviceError(f"cannot install the software driver: {error}") from error
