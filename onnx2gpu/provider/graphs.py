"""From a graph that ONNX Runtime shows to a `Model` of any of its nodes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from onnx2gpu.importer.reader import read_proto
from onnx2gpu.importer.reader.external import ExternalData
from onnx2gpu.model import Model
from onnx2gpu.provider.api import Api, Handle, ffi, handle, lib, text
from onnx2gpu.provider.versions import suitable_runtime
from onnx2gpu_runtime.errors import UnsupportedError

_SMALL_BYTES = 1024
"""Constants up to this size are copied, as shape inference needs to see them."""
_CONTRIB = "com.microsoft"
_FIRST_WITH_OUTER_VALUES = 1, 27
"""Earlier releases do not give a provider the values that only a node's subgraphs read."""


class Node(NamedTuple):
    handle: Handle
    proto: NodeProto
    reads: tuple[str, ...]
    """Its inputs, and the outer values that its subgraphs use."""
    writes: tuple[str, ...]


class Graph(ExternalData):
    """Reads nodes during one call from ONNX Runtime, and holds what they refer to.

    Weights stay in ONNX Runtime's memory, and reach the reader as external data.
    """

    def __init__(self, api: Api, graph: Handle) -> None:
        self._api = api
        self.types: dict[str, TypeProto] = {}
        self.constants: dict[str, TensorProto] = {}
        self._weights: list[memoryview] = []
        count = api.get("Graph_GetNumOperatorSets", graph)
        domains, versions = ffi.new("char*[]", count), ffi.new("int64_t[]", count)
        api.call("Graph_GetOperatorSets", graph, domains, versions, count)
        self._opsets = list(map(helper.make_opsetid, map(text, domains), versions))

    def nodes(self, graph: Handle) -> list[Node]:
        """In an order that they can run in."""
        return [self.node(node) for node in self._api.listed("Graph_GetNodes", graph)]

    def node(self, node: Handle) -> Node:
        api = self._api
        proto = NodeProto(
            name=api.text("Node_GetName", node),
            op_type=api.text("Node_GetOperatorType", node),
            domain=api.text("Node_GetDomain", node),
            input=self.values("Node_GetInputs", node),
            output=self.values("Node_GetOutputs", node),
        )
        for attribute in api.listed("Node_GetAttributes", node):
            if (kind := api.get("OpAttr_GetType", attribute)) != lib.ORT_OP_ATTR_GRAPH:
                given = self._attribute(attribute, kind)
                # ONNX Runtime fills in defaults, also of attributes that are newer than we are.
                if proto.domain != _CONTRIB or given not in _contrib_defaults()[proto.op_type]:
                    proto.attribute.append(given)
        reads = [*proto.input, *self.values("Node_GetImplicitInputs", node)]
        if count := api.get("Node_GetNumSubgraphs", node):
            bodies, names = ffi.new("handle[]", count), ffi.new("char*[]", count)
            api.call("Node_GetSubgraphs", node, bodies, count, names)
            for name, body in zip(names, bodies, strict=True):
                inner = self._body(body)
                proto.attribute.add(name=text(name), type=AttributeProto.GRAPH, g=inner)
        return Node(node, proto, tuple(filter(None, reads)), tuple(filter(None, proto.output)))

    def values(self, lister: str, owner: Handle) -> list[str]:
        """The names of a node's or a graph's inputs or outputs. Their types become known."""
        return [self._value(value) if value else "" for value in self._api.listed(lister, owner)]

    def model(self, nodes: Sequence[Node], outputs: Iterable[str]) -> Model:
        """Raises what the reader does. The inputs are whatever else the nodes read."""
        written = {name: None for node in nodes for name in node.writes}
        outer = {name: None for node in nodes for name in node.reads if name not in written}
        inputs = [name for name in outer if name not in self.constants]
        if self._api.release < _FIRST_WITH_OUTER_VALUES:
            for node in nodes:
                if set(node.reads).difference(node.proto.input, self.constants):
                    raise UnsupportedError(
                        "a subgraph that reads outer values needs onnxruntime 1.27"
                    )
        graph = GraphProto(node=[node.proto for node in nodes])
        graph.initializer.extend(self.constants[name] for name in outer if name in self.constants)
        self._declare(graph, inputs, outputs)
        return read_proto(ModelProto(graph=graph, opset_import=self._opsets), self)

    def read(self, tensor: TensorProto, what: str, needed: int) -> memoryview:
        return self._weights[int(tensor.external_data[0].value)]

    def _body(self, body: Handle) -> GraphProto:
        # A body has names of its own: another branch may use the same ones for other values.
        around = self.types, self.constants
        self.types, self.constants = {}, {}
        graph = GraphProto(node=[node.proto for node in self.nodes(body)])
        for value in self._api.listed("Graph_GetInitializers", body):
            if not self._api.get("ValueInfo_IsFromOuterScope", value):
                graph.initializer.append(self._initializer(self._value(value), value))
        inputs = self.values("Graph_GetInputs", body)
        self._declare(graph, inputs, self.values("Graph_GetOutputs", body))
        self.types, self.constants = around
        return graph

    def _declare(self, graph: GraphProto, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        inner = (name for node in graph.node for name in node.output if name)
        lists = (graph.input, inputs), (graph.output, outputs), (graph.value_info, inner)
        for infos, names in lists:
            infos.extend(helper.make_value_info(name, self.types[name]) for name in names)

    def _value(self, value: Handle) -> str:
        name = self._api.text("GetValueInfoName", value)
        if name not in self.types:
            self.types[name] = self._type(self._api.get("GetValueInfoTypeInfo", value))
            if self._api.get("ValueInfo_IsConstantInitializer", value):
                self.constants[name] = self._initializer(name, value)
        return name

    def _type(self, info: Handle) -> TypeProto:
        api = self._api
        match info and api.get("GetOnnxTypeFromTypeInfo", info):
            case lib.ONNX_TYPE_TENSOR:
                return self._tensor_type(api.get("CastTypeInfoToTensorInfo", info))
            case lib.ONNX_TYPE_SEQUENCE:
                sequence = api.get("CastTypeInfoToSequenceTypeInfo", info)
                element = self._owned_type(api.get("GetSequenceElementType", sequence))
                return helper.make_sequence_type_proto(element)
            case lib.ONNX_TYPE_OPTIONAL:
                optional = api.get("CastTypeInfoToOptionalTypeInfo", info)
                content = self._owned_type(api.get("GetOptionalContainedTypeInfo", optional))
                return helper.make_optional_type_proto(content)
            case lib.ONNX_TYPE_MAP:
                return TypeProto(map_type={})
            case lib.ONNX_TYPE_SPARSETENSOR:
                return TypeProto(sparse_tensor_type={})
        return TypeProto()

    def _owned_type(self, info: Handle) -> TypeProto:
        found = self._type(info)
        self._api.ReleaseTypeInfo(info)
        return found

    def _tensor_type(self, info: Handle) -> TypeProto:
        api, shape = self._api, None
        if api.TensorTypeAndShape_HasShape(info):
            rank = api.get("GetDimensionsCount", info)
            lengths, names = ffi.new("int64_t[]", rank), ffi.new("char*[]", rank)
            api.call("GetDimensions", info, lengths, rank)
            api.call("GetSymbolicDimensions", info, names, rank)
            pairs = zip(lengths, names, strict=True)
            shape = [length if length >= 0 else text(name) or None for length, name in pairs]
        return helper.make_tensor_type_proto(api.get("GetTensorElementType", info), shape)

    def _initializer(self, name: str, value: Handle) -> TensorProto:
        return self._tensor(name, self._api.get("ValueInfo_GetInitializerValue", value))

    def _tensor(self, name: str, value: Handle) -> TensorProto:
        api = self._api
        code, lengths, rank = ffi.new("int*"), ffi.new("int64_t**"), ffi.new("size_t*")
        api.call("GetTensorElementTypeAndShapeDataReference", value, code, lengths, rank)
        shape = [lengths[0][axis] for axis in range(rank[0])]
        tensor = TensorProto(name=name, data_type=code[0], dims=shape)
        if tensor.data_type == TensorProto.STRING:
            return tensor  # The reader refuses it by its type.
        data = ffi.cast("char*", api.get("GetTensorData", value))
        nbytes = api.get("GetTensorSizeInBytes", value)
        if nbytes <= _SMALL_BYTES:
            tensor.raw_data = ffi.buffer(data, nbytes)[:]
            return tensor
        # A sequence shares the ownership of its tensors, which the API offers in no other way.
        owner = api.get("CreateValue", [value], 1, lib.ONNX_TYPE_SEQUENCE)
        data = ffi.gc(data, lambda _: api.ReleaseValue(owner))
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="index", value=str(len(self._weights)))
        self._weights.append(memoryview(ffi.buffer(data, nbytes)))
        return tensor

    def _attribute(self, attribute: Handle, kind: int) -> AttributeProto:
        api = self._api
        name = api.text("OpAttr_GetName", attribute)
        if kind == lib.ORT_OP_ATTR_UNDEFINED:  # The API hides type and sparse tensor attributes.
            return AttributeProto(name=name, type=AttributeProto.TYPE_PROTO)
        if kind == lib.ORT_OP_ATTR_TENSOR:
            value = api.get("OpAttr_GetTensorAttributeAsOrtValue", attribute)
            tensor = self._tensor("", value)
            api.ReleaseValue(value)
            return AttributeProto(name=name, type=AttributeProto.TENSOR, t=tensor)
        nbytes = ffi.new("size_t*")
        api.ReleaseStatus(api.ReadOpAttr(attribute, kind, 0, 0, nbytes))  # This gives the size.
        buffer = ffi.new("char[]", nbytes[0])
        if len(buffer):
            api.call("ReadOpAttr", attribute, kind, handle(buffer), len(buffer), nbytes)
        data = memoryview(ffi.buffer(buffer))
        match kind:
            case lib.ORT_OP_ATTR_INT:
                return AttributeProto(name=name, type="INT", i=data.cast("q")[0])
            case lib.ORT_OP_ATTR_INTS:
                return AttributeProto(name=name, type="INTS", ints=data.cast("q"))
            case lib.ORT_OP_ATTR_FLOAT:
                return AttributeProto(name=name, type="FLOAT", f=data.cast("f")[0])
            case lib.ORT_OP_ATTR_FLOATS:
                return AttributeProto(name=name, type="FLOATS", floats=data.cast("f"))
            case lib.ORT_OP_ATTR_STRING:
                return AttributeProto(name=name, type="STRING", s=bytes(data))
        return AttributeProto(name=name, type="STRINGS", strings=bytes(data).split(b"\0")[:-1])


@cache
def _contrib_defaults() -> dict[str, list[AttributeProto]]:
    """By operator. The C API does not tell a default from a value that the model gives."""
    defaults = defaultdict(list)
    for schema in suitable_runtime().capi._pybind_state.get_all_operator_schema():
        if schema.domain == _CONTRIB:
            values = (attribute._default_value for attribute in schema.attributes.values())
            defaults[schema.name] = list(map(AttributeProto.FromString, values))
    return defaults
