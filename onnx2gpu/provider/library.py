"""The library that ONNX Runtime loads: its name on each system, and how it is built.

`python -m onnx2gpu.provider.library` builds it in place, with the package `ziglang`. setup.py runs
this file before anything is installed, so it imports only the standard library.
"""

import platform
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("trampoline.c")
C_COMPILER = (sys.executable, "-m", "ziglang", "cc")

_SUFFIXES = {"linux": "so", "windows": "dll", "macos": "dylib"}
_PROCESSORS = {"AMD64": "x86_64", "ARM64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"win32": "windows", "darwin": "macos"}

TARGETS = [f"{cpu}-{system}" for system in _SUFFIXES for cpu in ("x86_64", "aarch64")]
HOST = "-".join(
    (
        _PROCESSORS.get(platform.machine(), platform.machine()),
        _SYSTEMS.get(sys.platform, sys.platform),
    )
)


def path(target: str) -> Path:
    """The name has a checksum of the source, so that a build of an older one is never used."""
    checksum = zlib.crc32(SOURCE.read_bytes())
    suffix = _SUFFIXES[target.partition("-")[2]]
    return SOURCE.with_name("libraries") / f"{target}-{checksum:08x}.{suffix}"


def missing(targets: Iterable[str]) -> list[str]:
    return [target for target in targets if not path(target).exists()]


def build(targets: Iterable[str]) -> None:
    for target in missing(targets):
        library = path(target)
        flags = ["-shared", "-nostdlib", "-Os", "-s", "-fno-stack-protector"]
        if target.endswith("macos"):
            # By default it asks for the newest macOS, and records the folder that it was built in.
            target += ".11.0"
            flags.append(f"-Wl,-install_name,{library.name}")
        with tempfile.TemporaryDirectory() as folder:  # The linker leaves other files beside it.
            built = Path(folder, library.name)
            subprocess.run(
                [*C_COMPILER, "-target", target, *flags, SOURCE, "-o", built], check=True
            )
            library.parent.mkdir(exist_ok=True)
            shutil.copy(built, library)


if __name__ == "__main__":
    build(TARGETS)
