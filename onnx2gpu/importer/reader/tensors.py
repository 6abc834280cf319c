"""ONNX's tensors and types as `Initializer` and `Port`."""

from typing import Any, Literal

import numpy as np
from onnx import SparseTensorProto, TensorProto, TensorShapeProto, TypeProto, helper

from onnx2gpu.importer.reader.external import ExternalData
from onnx2gpu.importer.text import text
from onnx2gpu.limits import MAX_NESTING, MAX_RANK, MAX_SPARSE_BYTES, check_limit
from onnx2gpu.model import Dimension, Initializer, Port
from onnx2gpu.model.elements import (
    TYPE_NAMES,
    array_view,
    byte_count,
    bytes_view,
    dtype_named,
    is_four_bit,
)
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

ELEMENT_CODES = {
    dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in map(dtype_named, TYPE_NAMES)
}
DTYPES_BY_CODE = {int(code): dtype for dtype, code in ELEMENT_CODES.items()}
_FIELD_TYPES = {
    "float_data": np.float32,
    "double_data": np.float64,
    "int32_data": np.int32,
    "int64_data": np.int64,
    "uint64_data": np.uint64,
}


class UnsupportedTypeError(UnsupportedError):
    """Collected, so that one message can list all that a model needs."""


def element_type(code: int, what: str) -> np.dtype[Any]:
    if code in DTYPES_BY_CODE:
        return DTYPES_BY_CODE[code]
    if code <= TensorProto.UNDEFINED:
        raise ModelError(f"{what} has no element type")
    names = {number: name.lower() for name, number in TensorProto.DataType.items()}
    raise UnsupportedTypeError(f"the element type {names.get(code, code)}")


def read_port(name: str, declared: TypeProto) -> Port:
    containers: list[Literal["optional", "seq"]] = []
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append("seq" if kind == "sequence_type" else "optional")
        declared = getattr(declared, kind).elem_type
    check_limit(len(containers), MAX_NESTING, f"the nesting of {name!r}")
    if kind not in (None, "tensor_type"):
        raise UnsupportedTypeError(f"the {kind.replace('_', ' ')}")
    tensor = declared.tensor_type
    check_limit(len(tensor.shape.dim), MAX_RANK, f"the rank of {name!r}")
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(name, element_type(tensor.elem_type, repr(name)), shape, tuple(containers))


def _dimension(dimension: TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return text(dimension.dim_param) or None


class Tensors:
    """Reads the constants of one model."""

    def __init__(self, external: ExternalData) -> None:
        self._external = external
        self._sparse_bytes = 0

    def read(self, tensor: TensorProto | SparseTensorProto, what: str) -> Initializer:
        if isinstance(tensor, SparseTensorProto):
            return self._densified(tensor, what)
        dtype, shape = element_type(tensor.data_type, what), tuple(tensor.dims)
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external.read(tensor, what, byte_count(dtype, shape, what))
        elif tensor.HasField("raw_data"):
            raw = memoryview(tensor.raw_data)
        else:
            raw = _listed_bytes(tensor, dtype)
        data = array_view(raw, dtype, shape, what)
        if dtype == np.bool_:
            data = np.asarray(np.asarray(data).view(np.uint8) != 0)
        return Initializer(data, dtype, shape)

    def _densified(self, tensor: SparseTensorProto, what: str) -> Initializer:
        values, shape = self.read(tensor.values, what), tuple(tensor.dims)
        if is_four_bit(values.dtype):
            raise UnsupportedTypeError(f"sparse {values.dtype}")
        self._sparse_bytes += byte_count(values.dtype, shape, what)
        check_limit(
            self._sparse_bytes, MAX_SPARSE_BYTES, f"with {what}, the size of sparse tensors"
        )
        dense = np.zeros(shape, values.dtype)
        count = values.data.size
        if count:
            indices = np.asarray(self.read(tensor.indices, f"the indices of {what}").data)
            if indices.dtype.kind != "i" or indices.shape not in ((count,), (count, len(shape))):
                raise ModelError(f"the indices of {what} do not match its {count} values")
            bounds = shape if indices.ndim == 2 else dense.size
            if not shape or (indices < 0).any() or (indices >= np.array(bounds)).any():
                raise ModelError(f"an index of {what} is outside its shape {shape}")
            flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
            dense.reshape(-1)[flat] = np.ravel(values.data)
        return Initializer(dense, values.dtype, shape)


def _listed_bytes(tensor: TensorProto, dtype: np.dtype[Any]) -> memoryview:
    """Return what `raw_data` would hold for a tensor that lists its values as numbers."""
    field = helper.tensor_dtype_to_field(tensor.data_type)
    values = np.array(getattr(tensor, field), _FIELD_TYPES[field])
    # The narrow types, floats among them, lie in the low bits of wider integers.
    if values.itemsize != dtype.itemsize:
        values = values.astype(f"u{dtype.itemsize}")
    return bytes_view(values)
