"""Follows element types through a model by the constraints of ONNX's schemas.

That takes a fraction of the time of ONNX's own inference, which works out shapes as well.
"""

from functools import lru_cache

from onnx import TensorProto, defs

from onnx2gpu.graph.dtypes import DType
from onnx2gpu.importer.reader.schemas import schema_named
from onnx2gpu.importer.reader.tensors import DTYPES_BY_CODE
from onnx2gpu.model import Initializer, Node
from onnx2gpu_runtime.errors import ModelError

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""Those that name the element type of a node's output."""

_DTYPES = {
    f"tensor({TensorProto.DataType.Name(code).lower()})": dtype
    for code, dtype in DTYPES_BY_CODE.items()
}


def output_types(node: Node, types: list[DType | None]) -> list[DType | None]:
    """None is a type that is not known, or no tensor's. Raises if the inputs' types do not fit."""
    results = list(_constrained(node.operator, node.opset, tuple(types), len(node.outputs)))
    if results and results[0] is None and node.operator != "SequenceEmpty":
        results[0] = _named_type(node)
    return results


def _named_type(node: Node) -> DType | None:
    if node.operator == "ConstantOfShape" and isinstance(node.attributes.get("value"), Initializer):
        dtype: DType = node.attributes["value"].dtype
        return dtype
    codes = (node.attributes[name] for name in TYPE_ATTRIBUTES if name in node.attributes)
    return DTYPES_BY_CODE.get(next(codes, TensorProto.UNDEFINED))


@lru_cache(maxsize=4096)
def _constrained(
    operator: str, opset: int, types: tuple[DType | None, ...], output_count: int
) -> tuple[DType | None, ...]:
    if (schema := schema_named(operator, "", opset)) is None:
        return ()
    inputs, outputs = schema.original.inputs, schema.original.outputs
    bound: dict[str, DType] = {}
    for index, dtype in enumerate(types):
        formal = inputs[min(index, len(inputs) - 1)]
        if dtype is None or not formal.is_homogeneous:
            continue
        if dtype not in _allowed(operator, opset, formal.name):
            raise ModelError(f"its input {formal.name} cannot be {dtype}")
        if (other := bound.setdefault(formal.type_str, dtype)) != dtype:
            raise ModelError(f"the types {other} and {dtype} do not match")

    def result(formal: defs.OpSchema.FormalParameter) -> DType | None:
        if len(formal.types) == 1:
            return _DTYPES.get(min(formal.types))
        return bound.get(formal.type_str) if formal.is_homogeneous else None

    return tuple(result(outputs[min(index, len(outputs) - 1)]) for index in range(output_count))


@lru_cache(maxsize=4096)
def _allowed(operator: str, opset: int, parameter: str) -> frozenset[DType]:
    """With the types that later opsets added, which exporters were often ahead of."""
    schemas = (
        schema_named(operator, "", version) for version in (opset, defs.onnx_opset_version())
    )
    formals = [formal for schema in schemas if schema for formal in schema.original.inputs]
    names = {name for formal in formals if formal.name == parameter for name in formal.types}
    return frozenset(dtype for name, dtype in _DTYPES.items() if name in names)
