"""Inputs and outputs as .npy and .npz files. Pickles are never loaded."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from onnx2gpu.files import atomic_write, read_file
from onnx2gpu.model.elements import widened
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.plan import Array

SUFFIXES = (".npy", ".npz")
_NPY_START, _ZIP_START = b"\x93NUMPY", b"PK"
_NO_NAME = "arr_0"
"""What `numpy.savez` calls an array that is passed without a keyword."""


@dataclass(frozen=True)
class Source:
    """One `--input`."""

    path: Path
    name: str | None
    """The input that it is for, if the command line says."""

    @classmethod
    def parse(cls, text: str, names: Sequence[str]) -> "Source":
        # Both a name and a path may have "=" in them.
        for name in sorted(names, key=len, reverse=True):
            if text.startswith(f"{name}="):
                return cls(Path(text.removeprefix(f"{name}=")), name)
        name, equals, path = text.partition("=")
        return (
            cls(Path(path), name) if equals and not Path(text).exists() else cls(Path(text), None)
        )


def suffix_of(path: Path) -> str:
    """In lower case, since C.NPY is an array too."""
    return path.suffix.lower()


def read_feed(sources: Sequence[Source], names: Sequence[str]) -> dict[str, Array]:
    """Load inputs. `names` are the model's, of which an unnamed array gets the one left over."""
    feed: dict[str, Array] = {}
    unnamed: dict[Path, Array] = {}
    for source in sources:
        content = _read(source.path)
        if isinstance(content, dict) and list(content) == [_NO_NAME] and _NO_NAME not in names:
            content = content[_NO_NAME]
        if isinstance(content, np.ndarray):
            if source.name is None:
                unnamed[source.path] = content
                continue
            content = {source.name: content}
        elif source.name is not None:
            raise InputError(f"{str(source.path)!r} names its own arrays: give it without NAME=")
        if repeated := sorted(feed.keys() & content.keys()):
            raise InputError(f"input {repeated[0]!r} is given twice")
        feed |= content
    left = [name for name in names if name not in feed]
    for path, array in unnamed.items():
        if len(unnamed) > 1 or len(left) != 1:
            raise InputError(
                f"say which input {str(path)!r} is for, as --input NAME=FILE: "
                f"the model's inputs are {list(names)}"
            )
        feed[left[0]] = array
    return feed


def _read(path: Path) -> Array | dict[str, Array]:
    if not read_file(path, len(_NPY_START)).startswith((_NPY_START, _ZIP_START)):
        raise InputError(f"{str(path)!r} is not an .npy or .npz file: write one with numpy.save")
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except Exception as error:  # NumPy passes on whatever zipfile, zlib or its parser raise.
        raise InputError(f"cannot read {str(path)!r}: {error}") from error


def flatten(names: Sequence[str], outputs: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """Each array of a model's outputs. Those of a sequence are named y.0, y.1 and so on."""
    for name, value in zip(names, outputs, strict=True):
        if isinstance(value, list):
            yield from flatten([f"{name}.{index}" for index in range(len(value))], value)
        elif value is not None:
            yield name, value


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write one array as .npy, or any number as .npz."""
    if suffix_of(path) == ".npy":
        check_single(path, list(arrays))
    with atomic_write(path) as file:
        if suffix_of(path) == ".npy":
            np.save(file, _portable(*arrays.values()), allow_pickle=False)
            return
        # numpy.savez takes names as keywords, where "file" and "allow_pickle" are its own.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{_member(name)}.npy", "w", force_zip64=True) as member:
                    np.save(member, _portable(array), allow_pickle=False)


def check_single(path: Path, names: Sequence[str]) -> None:
    if len(names) != 1:
        raise InputError(
            f"{str(path)!r} holds one array, but the outputs are {list(names)}: "
            "write an .npz file, or choose one with --only"
        )


def _member(name: str) -> str:
    """The name itself, unless unpacking the archive would take it for a path out of the folder."""
    is_plain = name.isprintable() and "\\" not in name and not {"", ".."} & set(name.split("/"))
    return name if is_plain else quote(name, safe="")


def _portable(array: Array) -> Array:
    """Widen bfloat16 and the other types that .npy files cannot name."""
    return array if array.dtype.type.__module__ == "numpy" else widened(array)
