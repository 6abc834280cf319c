"""Writes what each stage of the compiler made, for people to read."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from onnx2gpu.compiler import Compilation
from onnx2gpu.files import StrPath, atomic_write, make_folder
from onnx2gpu.graph.text import graph_lines, names_of
from onnx2gpu.planner.text import kernel_lines


class Dump:
    """Each compilation gets a numbered folder. No file is named after anything in the model."""

    def __init__(self, folder: StrPath) -> None:
        self._folder, self._numbers = Path(folder), itertools.count()

    def __call__(self, compilation: Compilation) -> None:
        folder = self._folder / f"segment{next(self._numbers)}"
        make_folder(folder / "shaders")
        names = names_of(compilation.rewritten)
        _write(folder / "1-graph.txt", graph_lines(compilation.graph))
        _write(folder / "2-rewritten.txt", graph_lines(compilation.rewritten))
        _write(folder / "3-kernels.txt", kernel_lines(compilation.kernels, names))

        numbers = {spec.storage: number for number, spec in enumerate(compilation.kernels)}
        files: dict[str, str] = {}
        schedule = []
        for position, stage in enumerate(compilation.stages):
            schedule.append(f"stage {position}")
            for spec, code in stage:
                name = f"shaders/{len(files)}-{code.template}.comp"
                name = files.setdefault(code.shader.source, name)
                kernel = f"kernel {numbers[spec.storage]}" if spec else code.template
                schedule.append(f"  {kernel}: {name}, {code.groups} workgroups")
        _write(folder / "4-schedule.txt", schedule)
        for source, name in files.items():
            _write(folder / name, source.splitlines())


def _write(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
