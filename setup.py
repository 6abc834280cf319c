"""Adds the library of the ONNX Runtime provider to a build. The rest is in pyproject.toml."""

import importlib.util
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

from setuptools import setup
from setuptools.command.build_py import build_py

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


setup(
    cmdclass={"build_py": BuildWithLibraries},
    setup_requires=["ziglang>=0.15"] if library.missing(library.TARGETS) else [],
)
