"""Python imports this as it starts, in the processes under `onnx2gpu exec`.

It waits for the program to import ONNX Runtime, so a process that never does pays nothing.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _Watcher:
    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "onnxruntime" or self._is_asking:
            return None
        self._is_asking = True  # The import system calls finders under its lock.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader and spec.submodule_search_locations:  # The stand-in has none.
            execute = spec.loader.exec_module

            def execute_and_prefer(module: ModuleType) -> None:
                execute(module)
                _prefer()

            spec.loader.exec_module = execute_and_prefer  # type: ignore[method-assign]
        return spec


def _prefer() -> None:
    if not importlib.util.find_spec("onnx2gpu"):
        raise RuntimeError(f"`onnx2gpu exec` needs onnx2gpu installed for {sys.executable} too")
    from onnx2gpu.provider.preference import prefer

    prefer()


def _run_hidden_namesake() -> None:
    """The system or the user may have a `sitecustomize` of their own, later on the path."""
    here = os.path.dirname(__file__)  # noqa: PTH120  Importing pathlib would slow every start.
    spec = PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_hidden_namesake()
