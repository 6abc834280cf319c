"""Reading and writing files, with errors that name the file and the cause."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from onnx2gpu_runtime.errors import InputError

StrPath: TypeAlias = str | os.PathLike[str]

_LONGEST_READ = 1 << 30
"""macOS refuses to read 2 GiB at once."""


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


class OpenFile:
    """A file that any thread may read at any offset, even after it is renamed or deleted."""

    def __init__(self, path: StrPath) -> None:
        self.name = os.fspath(path)
        with _reporting("read", path):
            self._file = Path(path).open("rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        self._stamp = self._size_and_time()
        self.size = self._stamp[0]

    def was_modified(self) -> bool:
        return self._size_and_time() != self._stamp

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Return how many bytes were read, which is fewer than fit only at the end of the file."""
        done = 0
        with _reporting("read", self.name):
            while rest := buffer[done : done + _LONGEST_READ]:
                if not (count := self._read_some(rest, offset + done)):
                    break
                done += count
        return done

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if sys.platform == "win32":  # It has no call that reads at an offset.
            with self._seeking:
                self._file.seek(offset)
                return self._file.readinto(buffer)
        return os.preadv(self._file.fileno(), [buffer], offset)

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def make_folder(path: StrPath) -> None:
    with _reporting("make the folder", path):
        Path(path).mkdir(parents=True, exist_ok=True)


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an exception."""
    with _reporting("write", path):
        target = Path(os.path.realpath(path))
        # Renaming would replace a device or a pipe, such as /dev/null, with a plain file.
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        temporary = target.with_name(f".onnx2gpu-{os.urandom(8).hex()}.tmp")
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(target, temporary)
        finally:
            temporary.unlink(missing_ok=True)


def _replace(target: Path, new: Path) -> None:
    try:
        new.replace(target)
    except PermissionError as error:
        if sys.platform == "win32":
            raise OSError("it is read-only, or open in a Session or another program") from error
        raise


def refuse_overwriting(output: StrPath, *inputs: StrPath) -> None:
    """Raise if `output` is one of the existing files `inputs`, under any name."""
    with _reporting("write", output):
        if Path(output).exists() and any(Path(output).samefile(path) for path in inputs):
            raise InputError(
                f"the output {os.fspath(output)!r} would overwrite an input: choose another name"
            )
