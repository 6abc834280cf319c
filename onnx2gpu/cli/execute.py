"""`onnx2gpu exec`."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from onnx2gpu import provider
from onnx2gpu.model import Precision
from onnx2gpu.ort.providers import ALIAS_FOLDER, put_first_for_children, set_defaults
from onnx2gpu.provider.preference import STARTUP_FOLDER
from onnx2gpu.provider.versions import suitable_runtime
from onnx2gpu_runtime.errors import InputError, UnsupportedError

logger = logging.getLogger("onnx2gpu")


def execute(
    program: str,
    arguments: Sequence[str],
    is_module: bool,
    device: int | None,
    precision: Precision | None,
    tune: bool,
) -> None:
    """Become the program. All that it needs is in the environment, which its children inherit."""
    command = [*_command(program, is_module), *arguments]
    set_defaults(device=device, precision=precision, tune=tune or None)
    put_first_for_children(STARTUP_FOLDER if _has_provider() else ALIAS_FOLDER)
    if os.name == "nt":  # There `execv` would return to the shell at once.
        sys.exit(subprocess.call(command))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    try:
        os.execv(command[0], command)
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from error


def _command(program: str, is_module: bool) -> list[str]:
    if is_module:
        # Looking further in would import the package here. Python reports a missing submodule.
        package = program.partition(".")[0]
        if not package or not (find_spec(package) or PathFinder.find_spec(package, ["."])):
            raise InputError(f"there is no module {program!r}")
        return [sys.executable, "-m", program]
    path = Path(program)
    if (found := shutil.which(program)) and not (path.is_file() and _is_python(path)):
        return [found]
    if path.exists():
        return [sys.executable, program]
    raise InputError(f"there is no script or command {program!r}: for a module, use -m")


def _is_python(path: Path) -> bool:
    """Such a file runs in our own interpreter, even if it is executable and names another."""
    with path.open("rb") as file:
        line = file.readline(256)
    return path.suffix in (".py", ".pyz") or (line.startswith(b"#!") and b"python" in line)


def _has_provider() -> bool:
    try:
        suitable_runtime()
    except UnsupportedError as error:
        logger.info("Using the stand-in for ONNX Runtime, as %s", error)
        return False
    provider.get_library_path()  # If it is missing, say so before the program can hide the error.
    return True
