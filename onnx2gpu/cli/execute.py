"""`onnx2gpu exec`."""

import importlib.util
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from onnx2gpu import ort
from onnx2gpu.model import Precision
from onnx2gpu_runtime.errors import InputError


def execute(
    program: str,
    arguments: Sequence[str],
    is_module: bool,
    device: int | None,
    precision: Precision | None,
    tune: bool,
) -> None:
    """Run a program as `python` would, with the same `sys.argv` and start of `sys.path`."""
    if not is_module and not Path(program).exists():
        raise InputError(f"there is no script {program!r}: for a module, use -m")
    ort.install(device, precision, tune or None)
    sys.argv = [program, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(program).resolve().parent))
    if is_module:
        _check_module(program)
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


def _check_module(name: str) -> None:
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot run the module {name!r}: {error}") from error
    if not found:
        raise InputError(f"there is no module {name!r}")
