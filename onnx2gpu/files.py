"""Reading and writing whole files, with errors that name the file and the cause."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from onnx2gpu_runtime.errors import InputError

StrPath: TypeAlias = str | os.PathLike[str]


@contextmanager
def _reporting(verb: str, path: StrPath) -> Iterator[None]:
    if "\0" in os.fspath(path):
        raise InputError(f"cannot {verb} {os.fspath(path)!r}: the name has a null character")
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {verb} {os.fspath(path)!r}: {error.strerror or error}") from error


def read_file(path: StrPath, length: int = -1) -> bytes:
    """Return a file's first `length` bytes, or all of them."""
    with _reporting("read", path), Path(path).open("rb") as file:
        if not file.seekable():  # Callers look at a file's start, and then open it again.
            raise OSError("it is a pipe or a terminal: save it as a file first")
        return file.read(length)


def map_file(path: StrPath) -> memoryview:
    """Return a read-only map of a file, which lasts as long as any view of it."""
    with _reporting("read", path), Path(path).open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an exception."""
    with _reporting("write", path):
        target = Path(os.path.realpath(path))
        # Renaming would replace a device or a pipe, such as /dev/null, with a plain file.
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        temporary = target.with_name(f".onnx2gpu-{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def refuse_overwriting(output: StrPath, *inputs: StrPath) -> None:
    """Raise if `output` is one of the existing files `inputs`, under any name."""
    with _reporting("write", output):
        if Path(output).exists() and any(Path(output).samefile(path) for path in inputs):
            raise InputError(
                f"the output {os.fspath(output)!r} would overwrite an input: choose another name"
            )
