"""Finds the packages, and builds the provider's library. The rest is in pyproject.toml."""

import importlib.util
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

FOLDERS = {
    "onnx2gpu": "onnx2gpu",
    "onnx2gpu_runtime": "runtime/onnx2gpu_runtime",
    "onnx2gpu_shaders": "shaders",
}
library = SimpleNamespace(**runpy.run_path("onnx2gpu/provider/library.py"))


class BuildWithLibraries(build_py):
    def run(self):
        super().run()
        # Only a build without isolation can lack it. The provider then says what is missing.
        if importlib.util.find_spec("ziglang"):
            library.build(library.TARGETS)
        if not self.editable_mode:
            folder = Path(self.build_lib, "onnx2gpu/provider/libraries")
            folder.mkdir(exist_ok=True)
            for built in filter(Path.exists, map(library.path, library.TARGETS)):
                shutil.copy(built, folder)


def packages():
    for root, folder in FOLDERS.items():
        yield root
        for name in find_namespace_packages(folder, exclude=["provider.libraries"]):
            yield f"{root}.{name}"


setup(
    packages=list(packages()),
    package_dir=FOLDERS,
    cmdclass={"build_py": BuildWithLibraries},
    setup_requires=["ziglang>=0.15"] if library.missing(library.TARGETS) else [],
)
