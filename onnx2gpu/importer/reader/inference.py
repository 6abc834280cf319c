"""The types of values, which some of ONNX's function bodies depend on.

Most models need none, so nodes are only noted down until a type is asked for. Inference then
goes node by node, and sees the data of small constants only.
"""

import math
from collections import deque

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper, shape_inference

from onnx2gpu.importer.reader.schemas import Schema, domain_name
from onnx2gpu.importer.reader.tensors import DTYPES_BY_CODE, ELEMENT_CODES
from onnx2gpu.importer.text import NATIVE_ERRORS
from onnx2gpu.limits import MAX_ELEMENTS, MAX_RANK
from onnx2gpu.model import Initializer, Node, bodies_of


class Types:
    def __init__(self, initializers: dict[str, Initializer]) -> None:
        self._initializers = initializers
        self._known: dict[str, TypeProto] = {}
        self._hints: dict[str, TypeProto] = {}
        self._originals: dict[str, str] = {}
        self._pending: deque[tuple[Node, NodeProto, Schema | None]] = deque()
        self.overridable: set[str] = set()

    def declare(self, name: str, declared: TypeProto) -> None:
        """Record the type of a model's input, which callers are held to."""
        self._known[name] = TypeProto()
        self._known[name].CopyFrom(declared)
        for dimension in self._known[name].tensor_type.shape.dim:
            if dimension.dim_value < 0 or dimension.dim_param:
                dimension.Clear()

    def hint(self, name: str, declared: TypeProto) -> None:
        """Record what the model claims, for use where inference cannot tell."""
        if declared.WhichOneof("value"):
            self._hints[name] = declared

    def resembles(self, name: str, other: str) -> None:
        """Record that a value has another's type, though perhaps not its shape."""
        self._originals[name] = other

    def note(self, node: Node, proto: NodeProto, schema: Schema | None) -> None:
        self._pending.append((node, proto, schema))

    def of(self, name: str) -> TypeProto:
        """Return the type of a value, which is empty if it is unknown."""
        while self._pending:
            node, proto, schema = self._pending.popleft()
            for output, found in zip(node.outputs, self._infer(node, proto, schema), strict=False):
                if output and found.WhichOneof("value"):
                    self._known[output] = found
        return self._type(name)

    def empty_stack(self, name: str, declared: TypeProto) -> Initializer | None:
        """No copies of a value, along a new first axis. Lengths that are not known become 0."""
        is_complete = declared.tensor_type.elem_type and declared.tensor_type.HasField("shape")
        found = (declared if is_complete else self.of(name)).tensor_type
        dtype = DTYPES_BY_CODE.get(found.elem_type)
        shape = (0, *(max(dimension.dim_value, 0) for dimension in found.shape.dim))
        if dtype is None or len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            return None
        return Initializer(np.empty(shape, dtype), dtype, shape)

    def _type(self, name: str) -> TypeProto:
        known = self._known.get(name, TypeProto())
        if name in self._initializers and name not in self._known:
            constant = self._initializers[name]
            return helper.make_tensor_type_proto(ELEMENT_CODES[constant.dtype], constant.shape)
        is_vague = known.WhichOneof("value") in (None, "tensor_type")
        if name in self._hints and is_vague and not known.tensor_type.HasField("shape"):
            return _without_lengths(self._hints[name])
        if name in self._originals:
            return _without_shape(self._type(self._originals[name]))
        return known

    def _infer(self, node: Node, proto: NodeProto, schema: Schema | None) -> list[TypeProto]:
        if bodies := bodies_of(node):
            results = bodies[0].outputs[node.operator == "Loop" :]
            return [_without_shape(self._type(name)) for name in results]
        types = {name: self._type(name) for name in node.inputs if name}
        if schema is None:
            # An operator that ONNX does not know, such as com.microsoft.Gelu.
            first = _without_shape(next(iter(types.values()), TypeProto()))
            return [TypeProto() if name in self._hints else first for name in node.outputs]
        if not all(item.WhichOneof("value") for item in types.values()):
            return []
        domain = domain_name(proto.domain)
        renamed = helper.make_node(proto.op_type, node.inputs, node.outputs, domain=domain)
        renamed.attribute.extend(proto.attribute)
        opsets = [helper.make_opsetid(domain, node.opset)]
        try:
            found = shape_inference.infer_node_outputs(
                schema.original, renamed, types, self._small_data(node), opset_imports=opsets
            )
        except NATIVE_ERRORS:
            return []
        return [found.get(name, TypeProto()) for name in node.outputs]

    def _small_data(self, node: Node) -> dict[str, TensorProto]:
        fixed = [name for name in node.inputs if name not in self.overridable]
        arrays = {
            name: self._initializers[name].data for name in fixed if name in self._initializers
        }
        return {
            name: numpy_helper.from_array(np.asarray(array))
            for name, array in arrays.items()
            if array.dtype.kind in "if" and array.size <= 2 * MAX_RANK
        }


def _without_lengths(original: TypeProto) -> TypeProto:
    result = TypeProto()
    result.CopyFrom(original)
    for dimension in result.tensor_type.shape.dim:
        dimension.Clear()
    return result


def _without_shape(original: TypeProto) -> TypeProto:
    match original.WhichOneof("value"):
        case "tensor_type":
            return helper.make_tensor_type_proto(original.tensor_type.elem_type, None)
        case "sequence_type":
            return helper.make_sequence_type_proto(_without_shape(original.sequence_type.elem_type))
        case "optional_type":
            return helper.make_optional_type_proto(_without_shape(original.optional_type.elem_type))
    return TypeProto()
