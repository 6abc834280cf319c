"""Writes layouts.cdef: those functions, structs and constants of ONNX Runtime's C API that this
package names.

    python -m onnx2gpu.provider.make_layouts FOLDER

The folder holds onnxruntime_c_api.h, as conda-forge's onnxruntime-cpp 1.24 has it. Its version is
the one that the provider asks for, which every later ONNX Runtime serves. This needs `ziglang`.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import cffi

from onnx2gpu.provider.library import C_COMPILER

_HERE = Path(__file__).parent
_TABLES = ("OrtApiBase", "OrtApi", "OrtEpApi")
"""ONNX Runtime fills these in, so they may end after the last member that is used."""
_OURS = (
    *("OrtEpFactory", "OrtEp", "OrtNodeComputeInfo", "OrtNodeFusionOptions"),
    *("OrtAllocator", "OrtDataTransferImpl"),
)
_HEAD = """\
/* Written by make_layouts.py. Opaque pointers are integers, which are quicker to pass. */
typedef uintptr_t handle;
typedef intptr_t status; /* A handle too, but of a type that can be told apart. */
"""


def _spelled(kind: Any) -> str:
    if kind.cname == "OrtStatus *":
        return "status"
    if kind.kind == "pointer":
        return "handle" if kind.item.kind in ("struct", "void") else f"{_spelled(kind.item)}*"
    return "int" if kind.kind == "enum" else str(kind.cname)


def _members(kind: Any, used: set[str], is_table: bool) -> Iterator[str]:
    def is_needed(field: tuple[str, Any]) -> bool:
        return field[0] in used or field[1].type.kind != "function"

    runs = [(needed, list(fields)) for needed, fields in groupby(kind.fields, is_needed)]
    for number, (needed, fields) in enumerate(runs):
        if needed:
            yield from (_member(name, field.type) for name, field in fields)
        elif not is_table or number < len(runs) - 1:
            yield f"handle _{number}[{len(fields)}]"


def _member(name: str, kind: Any) -> str:
    if kind.kind != "function":
        return f"{_spelled(kind)} {name}"
    return f"{_spelled(kind.result)} (*{name})({', '.join(map(_spelled, kind.args)) or 'void'})"


def layouts(folder: Path, used: set[str]) -> Iterator[str]:
    header = (folder / "onnxruntime_c_api.h").read_text("utf-8")
    source = re.sub(r"#include <.*>", "", header)  # cffi knows the standard types.
    source += "\nenum { API_VERSION = ORT_API_VERSION };"
    command = [*C_COMPILER, "-E", "-P", "-w", "-xc", "-D__attribute__(x)=", f"-I{folder}", "-"]
    ffi = cffi.FFI()
    ffi.cdef(subprocess.check_output(command, input=source, text=True))

    yield _HEAD
    constants = ffi.dlopen(None)
    for name in sorted(used.intersection(dir(constants))):
        yield f"#define {name} {getattr(constants, name)}"
    for name in _TABLES + _OURS:
        yield "\ntypedef struct {"
        yield from (f"    {line};" for line in _members(ffi.typeof(name), used, name in _TABLES))
        yield f"}} {name};"


if __name__ == "__main__":
    words = set(re.findall(r"\w+", " ".join(x.read_text("utf-8") for x in _HERE.glob("*.py"))))
    # `Api.listed` makes these from the names of the functions that list.
    words |= {word.replace("_Get", "_GetNum") for word in words}
    lines = layouts(Path(sys.argv[1]), words)
    (_HERE / "layouts.cdef").write_text("\n".join(lines) + "\n", "utf-8")
