"""Parsing a model without its weights.

Protobuf refuses messages over 2 GB, and copies each weight twice on its way to NumPy. So the large
`raw_data` fields are cut out first, and become external data that points into the model's bytes.
"""

from typing import Any

from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx2gpu.importer.text import one_line
from onnx2gpu.limits import MAX_NESTING
from onnx2gpu_runtime.errors import ModelError

OWN_BYTES = "\0"
"""The location of external data that lies in the model itself. No file has this name."""

_LARGE = 4096
_MESSAGES_PER_GRAPH = 3
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}
_WAYS_TO_TENSORS: dict[tuple[Any, int], Any] = {
    (ModelProto, ModelProto.GRAPH_FIELD_NUMBER): GraphProto,
    (GraphProto, GraphProto.INITIALIZER_FIELD_NUMBER): TensorProto,
    (GraphProto, GraphProto.NODE_FIELD_NUMBER): NodeProto,
    (NodeProto, NodeProto.ATTRIBUTE_FIELD_NUMBER): AttributeProto,
    (AttributeProto, AttributeProto.T_FIELD_NUMBER): TensorProto,
    (AttributeProto, AttributeProto.G_FIELD_NUMBER): GraphProto,
}


def parse_without_weights(data: bytes) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(_slimmed(memoryview(data), ModelProto, 0, len(data), depth=0))
    except DecodeError as error:
        raise ModelError(
            f"this is not an ONNX model, or it is truncated or damaged ({one_line(error)})"
        ) from error
    return model


def _slimmed(data: memoryview, message: Any, position: int, end: int, depth: int) -> bytes:
    if depth > (MAX_NESTING + 1) * _MESSAGES_PER_GRAPH:
        return bytes(data[position:end])
    pieces: list[bytes | memoryview] = []
    kept_from, reference = position, b""
    while position < end:
        field_start = position
        tag, start, position = _field(data, position, end)
        if position - start < _LARGE:
            continue
        number = tag >> 3
        if inner := _WAYS_TO_TENSORS.get((message, number)):
            content = _slimmed(data, inner, start, position, depth + 1)
            replacement = _encoded(tag) + _encoded(len(content)) + content
        elif message is TensorProto and number == TensorProto.RAW_DATA_FIELD_NUMBER:
            replacement, reference = b"", _reference(start, position - start)
        else:
            continue
        pieces += [data[kept_from:field_start], replacement]
        kept_from = position
    # The last value of a field counts, and the tensor may go on to state a `data_location`.
    return b"".join([*pieces, data[kept_from:end], reference])


def _field(data: memoryview, position: int, end: int) -> tuple[int, int, int]:
    """Return a field's tag, and where its content starts and ends."""
    tag, position = _varint(data, position, end)
    wire_type = tag & 7
    if wire_type == _VARINT:
        return tag, position, _varint(data, position, end)[1]
    if wire_type == _LENGTH_DELIMITED:
        length, position = _varint(data, position, end)
    elif wire_type in _FIXED_LENGTHS:
        length = _FIXED_LENGTHS[wire_type]
    else:
        raise DecodeError(f"no field can start at byte {position - 1:,}")
    if position + length > end:
        raise DecodeError(f"a field at byte {position:,} runs past the end")
    return tag, position, position + length


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(start + 10, end)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise DecodeError(f"a number at byte {start:,} has no end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)


def _reference(offset: int, length: int) -> bytes:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in (("location", OWN_BYTES), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())
