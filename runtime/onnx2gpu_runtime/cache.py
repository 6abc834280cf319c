"""Results that are slow to make, kept in the user's cache folder.

A damaged, full or read-only cache only costs time, and processes may share one.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

KIND_BYTES = 512 << 20
"""How much each kind of entry may take. The least recently used go first."""
_SHELVES = 256
"""Each is bounded by itself, so that a write looks at few files."""
_LEAST_ENTRY_BYTES = 16 << 10
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    chosen = os.environ.get("ONNX2GPU_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("onnx2gpu", appauthor=False)


def read(kind: str, key: str) -> bytes | None:
    path = _path(kind, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(path, data):
        return None
    with suppress(OSError):
        os.utime(path)
    return data


def write(kind: str, key: str, data: bytes) -> None:
    path = _path(kind, key)
    shelf = path.parent
    with suppress(OSError):
        shelf.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shelf.mkdir(mode=0o700, exist_ok=True)
        _make_room(shelf, len(data))
        descriptor, draft = tempfile.mkstemp(dir=shelf)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(path, data) + data)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _path(kind: str, key: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return folder() / kind / digest[:2] / digest[2:]


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _make_room(shelf: Path, nbytes: int) -> None:
    entries = []
    for path in shelf.iterdir():
        with suppress(FileNotFoundError):  # Another process may be at work here too.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        nbytes += max(size, _LEAST_ENTRY_BYTES)
        if nbytes > KIND_BYTES // _SHELVES:
            path.unlink(missing_ok=True)
