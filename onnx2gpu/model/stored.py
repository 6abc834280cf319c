"""Large weights, which stay in their file and are read each time that they are needed.

A memory map would do that too, but it shows whatever is written over the file later, and kills the
process if the file shrinks. So each weight is hashed when its model is opened, and every later read
must give the same hash.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xxhash

from onnx2gpu.files import OpenFile, StrPath
from onnx2gpu_runtime import threads
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array

SMALLEST_FILE_BYTES = 16 << 20
"""Smaller files are read whole: some models have one for each tensor, too many to keep open."""
_PIECE_BYTES = 2 << 20
_HASHING_THREADS = min(threads.CORES, 4)


@dataclass(frozen=True)
class FileRange:
    """Bytes of a file that are not read yet. It is sliced as a `memoryview` is."""

    file: OpenFile
    offsets: range
    arrays: "weakref.WeakSet[StoredArray]"
    """All that lie in the file."""

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, part: slice) -> "FileRange":
        return FileRange(self.file, self.offsets[part], self.arrays)

    def __bytes__(self) -> bytes:
        return self.read().tobytes()

    def read(self) -> Array:
        data = np.empty(len(self), np.uint8)
        if self.file.read_into(data.data, self.offsets.start) < len(self):
            raise _changed(self.file)
        return data


Bytes: TypeAlias = memoryview | FileRange


class StoredArray:
    """An array in a file. `np.asarray` reads it, or raises `ModelError` if it has changed."""

    def __init__(self, source: FileRange, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._source = source
        self._digest: bytes | None = None
        self._loaded: Callable[[], Array | None] = lambda: None
        """A weak reference, so that threads that each pack a slice of it share one copy."""
        self.dtype, self.shape = dtype, shape
        self.nbytes, self.itemsize = len(source), dtype.itemsize
        self.size = self.nbytes // self.itemsize
        source.arrays.add(self)

    def digest(self) -> bytes:
        """The 128-bit XXH3 hash of the contents, as they were when it was first asked for."""
        if self._digest is None:
            running = xxhash.xxh3_128()
            for piece in pieces(self._source):
                running.update(piece)
            self._digest = running.digest()
        return self._digest

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> Array:
        data = self._loaded()
        if data is None:
            data = self._source.read()
            if xxhash.xxh3_128_digest(data.data) != self.digest():
                raise _changed(self._source.file)
            data.flags.writeable = False
            self._loaded = weakref.ref(data)
        return np.array(data.view(self.dtype).reshape(self.shape), dtype, copy=copy)


def open_bytes(path: StrPath) -> Bytes:
    """The contents of a file. Call `record_digests` once its arrays have been made."""
    file = OpenFile(path)
    whole = FileRange(file, range(file.size), weakref.WeakSet())
    return whole if file.size >= SMALLEST_FILE_BYTES else whole.read().data


def record_digests(data: Bytes) -> None:
    """Hash the arrays that lie in a file, so that any later change to them is noticed."""
    if isinstance(data, FileRange):
        largest_first = sorted(data.arrays, key=lambda array: -array.nbytes)
        threads.in_parallel(StoredArray.digest, largest_first, _HASHING_THREADS)
        if data.file.was_modified():
            raise _changed(data.file)


def pieces(data: Bytes) -> Iterator[memoryview]:
    """All of the bytes in order, with few of them in memory at a time."""
    for start in range(0, len(data), _PIECE_BYTES):
        yield in_memory(data[start : start + _PIECE_BYTES])


def in_memory(data: Bytes) -> memoryview:
    return data.read().data if isinstance(data, FileRange) else data


def _changed(file: OpenFile) -> ModelError:
    return ModelError(
        f"{file.name!r} has been overwritten since the model was opened: open the model again. "
        "To replace a file that is in use, write a new one and rename it"
    )
