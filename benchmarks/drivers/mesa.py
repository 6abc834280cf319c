"""Mesa's drivers from Debian's unstable release, each started on a pretended GPU."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from onnx2gpu_runtime.capabilities import FragmentLayout

_PACKAGES = ["mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev"]
_LIBRARIES = "root/usr/lib/x86_64-linux-gnu"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Driver(NamedTuple):
    name: str
    shim: str
    """The library that stands in for the kernel's driver."""
    spills: str
    registers: str
    """Its names for two statistics. Each has its own idea of a register's size."""


_RADV = Driver("radeon", "amdgpu", "Spilled VGPRs", "VGPRs")
_ANV = Driver("intel", "intel", "Spills", "Max live registers")
_HONEYKRISP = Driver("asahi", "asahi", "Spills", "GPRs")
_TURNIP = Driver("freedreno", "freedreno", "STP Count", "Registers used")
_NVK = Driver("nouveau", "nouveau", "Spills to memory", "Number of GPRs")


class Gpu(NamedTuple):
    driver: Driver
    variables: dict[str, str]
    """Those that tell the shim which GPU to be."""
    layout: FragmentLayout | None = None
    """Of its matrices, which only a GPU that computes can be probed for."""


def _amd(chip: str, halves: int = 0) -> Gpu:
    """A thread holds a row of a fragment, or one of its halves."""
    length = 16 // max(halves, 1)
    thread_bits = (1, 0), (2, 0), (4, 0), (8, 0), (0, length % 16)
    layout = FragmentLayout(thread_bits, tuple((0, k) for k in range(length)))
    return Gpu(_RADV, {"AMDGPU_GPU_ID": chip}, layout if halves else None)


_NVIDIA_LAYOUT = FragmentLayout(
    ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)),
    tuple((row, k) for row in (0, 8) for k in (0, 1, 8, 9)),
)
GPUS = {
    "renoir": _amd("renoir"),
    "rdna2": _amd("navi21"),
    "rdna3": _amd("navi31", halves=1),
    "rdna4": _amd("gfx1201", halves=2),
    "iris-xe": Gpu(_ANV, {"INTEL_PCI_ID": "9a49"}),
    "arc-b580": Gpu(_ANV, {"INTEL_PCI_ID": "e20b", "INTEL_DISCRETE": "1"}),
    "m1": Gpu(_HONEYKRISP, {}),
    "adreno-750": Gpu(_TURNIP, {"FD_GPU_ID": "750"}),
    "nvk": Gpu(_NVK, {"NOUVEAU_CHIPSET": "192"}, _NVIDIA_LAYOUT),
}


def unpack(folder: Path) -> None:
    """Download the drivers and all that they need, unless that was done. It installs nothing."""
    intel_shim = folder / _LIBRARIES / "libintel_noop_drm_shim.so"
    if intel_shim.exists():
        return
    for name in "lists/partial", "cache/archives/partial", "none":
        (folder / name).mkdir(parents=True, exist_ok=True)
    listing = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(listing, text=True).split()
    if not mirrors:
        sys.exit("This needs Debian on x86-64, after `apt-get update`.")
    (folder / "sources").write_text(f"deb [signed-by={_KEYRING}] {mirrors[0]} sid main\n")
    (folder / "status").touch()
    places = {
        "Etc::sourcelist": "sources",
        "Etc::sourceparts": "none",
        "State::lists": "lists",
        "State::status": "status",
        "Cache": "cache",
    }
    apt = ["apt-get", "-q", *(f"-oDir::{key}={folder / name}" for key, name in places.items())]
    subprocess.check_call([*apt, "update"])
    subprocess.check_call([*apt, "install", "-yd", "--no-install-recommends", *_PACKAGES])
    for package in folder.glob("cache/archives/*.deb"):
        subprocess.check_call(["dpkg-deb", "-x", package, folder / "root"])
    headers, source = folder / "root/usr/include", Path(__file__).with_name("intel_shim.c")
    includes = [f"-I{headers}/libdrm", "-idirafter", headers]
    subprocess.check_call(["cc", "-shared", "-fPIC", *includes, source, "-o", intel_shim])


def python_on(gpu: Gpu, folder: Path, *arguments: str) -> str:
    """What Python prints when that GPU is its only one."""
    libraries = folder / _LIBRARIES
    # The drivers need a newer C library than the system's, and so that library's loader.
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    shim = ["--preload", libraries / f"lib{gpu.driver.shim}_noop_drm_shim.so"]
    variables = {
        "VK_DRIVER_FILES": str(folder / f"root/usr/share/vulkan/icd.d/{gpu.driver.name}_icd.json"),
        "ONNX2GPU_CACHE": str(folder / "kept"),
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    words = [*loader, *shim, sys.executable, *arguments]
    return subprocess.check_output(words, env=os.environ | variables | gpu.variables, text=True)
