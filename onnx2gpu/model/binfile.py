"""model.bin: a safetensors file of weights, the graph as JSON, and a checksum."""

import json
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from onnx2gpu.files import StrPath, atomic_write
from onnx2gpu.model import Model, graphjson
from onnx2gpu.model.elements import bytes_view, dtype_named
from onnx2gpu.model.formats import HEAD_LENGTH, is_safetensors, refuse_lookalike
from onnx2gpu.model.graphjson import typed
from onnx2gpu.model.stored import Bytes, open_bytes, pieces, record_digests
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

FORMAT_VERSION = 1

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_DATA_ALIGNMENT = 64
_STORED_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_TYPE_CODES = {name: code for code, name in _STORED_TYPES.items()}


def write_model(model: Model, path: StrPath) -> None:
    with atomic_write(path) as file:
        file.writelines(_pieces(model))


def model_bytes(model: Model) -> bytes:
    """Return what `write_model` would write."""
    return b"".join(_pieces(model))


def read_model(source: StrPath | bytes) -> Model:
    """Open a model.bin. The weights are read-only views of the bytes, or stay in a large file."""
    data = memoryview(source) if isinstance(source, bytes) else open_bytes(source)
    head = bytes(data[:HEAD_LENGTH])
    if not is_safetensors(head):
        refuse_lookalike(head)
        raise ModelError("this is not a model.bin, or its start is damaged")
    try:
        model = _parse(data)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise _damaged(str(cause)) from error
    record_digests(data)
    return model


def _pieces(model: Model) -> Iterator[bytes | memoryview]:
    graph, arrays = graphjson.encode(model)
    # The container allows no gaps. With the widest types first, every array is still aligned.
    weights = sorted(enumerate(arrays), key=lambda item: -item[1].itemsize)
    tensors = {f"tensor.{index}": array for index, array in weights}
    tensors["graph"] = np.frombuffer(graph, np.uint8)
    tensors["checksum"] = np.zeros(_CHECKSUM_BYTES, np.uint8)

    header: dict[str, Any] = {
        "__metadata__": {"format": "onnx2gpu", "version": f"{FORMAT_VERSION}"}
    }
    offset = 0
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {
            "dtype": _TYPE_CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)

    del tensors["checksum"]
    checksum = 0
    length = len(text).to_bytes(_LENGTH_BYTES, "little")
    for piece in chain([memoryview(length + text)], map(bytes_view, tensors.values())):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _parse(data: Bytes) -> Model:
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    if start > len(data):
        raise _damaged("it is truncated inside its header")
    header = typed(json.loads(bytes(data[_LENGTH_BYTES:start])), dict)
    _check_version(typed(header.get("__metadata__", {}), dict))

    length = start + typed(header["checksum"]["data_offsets"][1], int)
    if len(data) < length:
        raise _damaged(f"it is truncated to {len(data):,} of {length:,} bytes")
    checksum = 0
    for piece in pieces(data[:-_CHECKSUM_BYTES]):
        checksum = zlib.crc32(piece, checksum)
    if checksum != int.from_bytes(data[-_CHECKSUM_BYTES:], "little"):
        raise _damaged("its checksum does not match")

    def tensor(name: str) -> tuple[Bytes, np.dtype[Any]]:
        begin, end = header[name]["data_offsets"]
        if not 0 <= begin <= end <= len(data) - start:
            raise ValueError(f"{name} lies outside the file")
        return data[start + begin : start + end], dtype_named(_STORED_TYPES[header[name]["dtype"]])

    return graphjson.decode(bytes(tensor("graph")[0]), lambda index: tensor(f"tensor.{index}"))


def _check_version(metadata: dict[str, Any]) -> None:
    if metadata.get("format") != "onnx2gpu":
        raise ModelError(
            "this safetensors file has no onnx2gpu graph: it holds only weights, or is damaged"
        )
    version = int(typed(metadata["version"], str))
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"this model.bin has format version {version}, and this onnx2gpu reads up to "
            f"{FORMAT_VERSION}: upgrade onnx2gpu, or convert the ONNX file again"
        )


def _damaged(cause: str) -> ModelError:
    return ModelError(f"this model.bin is damaged ({cause}): copy or convert it again")
