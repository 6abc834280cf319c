"""ONNX graphs as bodies, with unique names, constants set apart and functions inlined."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, defs

import onnx2gpu.importer.operators  # noqa: F401 - Importing them fills the registry.
from onnx2gpu.importer import registry
from onnx2gpu.importer.reader.element_types import TYPE_ATTRIBUTES
from onnx2gpu.importer.reader.functions import LocalFunctions, with_arguments
from onnx2gpu.importer.reader.inference import Types
from onnx2gpu.importer.reader.order import ordered
from onnx2gpu.importer.reader.schemas import (
    MEMORY_HINT,
    Schema,
    check_node,
    described,
    domain_name,
    find_schema,
    node_name,
    operator_name,
    opset_versions,
    standard_function,
)
from onnx2gpu.importer.reader.tensors import Tensors, UnsupportedTypeError, element_type
from onnx2gpu.importer.refusals import Refusals
from onnx2gpu.importer.text import text
from onnx2gpu.limits import MAX_INLINED_BYTES, MAX_NESTING, MAX_NODES, check_limit
from onnx2gpu.model import Body, Initializer, Node, check_name
from onnx2gpu_runtime.errors import ModelError

_WITH_UNCHECKED_ATTRIBUTES = ("LayerNormalization", "SimplifiedLayerNormalization")
_NORMALIZATION_ATTRIBUTES = ("axis", "epsilon", "stash_type")


@dataclass(frozen=True)
class Scope:
    """What applies inside one graph or one call of a function."""

    opsets: dict[str, int]
    values: ChainMap[str, str] = field(default_factory=ChainMap)
    """The unique name for each name that ONNX uses here."""
    reserved: dict[str, str] = field(default_factory=dict)
    """Unique names that were settled before their values are defined."""
    arguments: dict[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    """Tells the nodes of one call of a model's function from those of another."""
    origin: tuple[str, str] | None = None
    """Inside a function body of ONNX's, the operator and the name of the model's own node."""
    depth: int = 0


class GraphReader:
    """Reads the graphs of one model."""

    def __init__(self, tensors: Tensors, functions: LocalFunctions) -> None:
        self.initializers: dict[str, Initializer] = {}
        self.types = Types(self.initializers)
        self.refusals = Refusals()
        self._tensors = tensors
        self._functions = functions
        self._name_counts: dict[str, int] = {}
        self._node_count = 0
        self._inlined_bytes = 0

    def main_body(self, graph: GraphProto, opsets: dict[str, int]) -> Body:
        public = {item.name: text(item.name) for item in (*graph.input, *graph.output)}
        self._name_counts.update(dict.fromkeys(public.values(), 1))
        for item in graph.input:
            self.types.declare(text(item.name), item.type)
            self.types.overridable.add(text(item.name))
        return self._body(graph, Scope(opsets, reserved=public))

    def _body(self, graph: GraphProto, scope: Scope) -> Body:
        # Of initializers with one name the last counts, as in ONNX Runtime.
        tensors: dict[str, Any] = {item.name: item for item in graph.initializer}
        tensors |= {item.values.name: item for item in graph.sparse_initializer}
        for name, tensor in tensors.items():
            unique = self._define(name, scope)
            try:
                self.initializers[unique] = self._tensors.read(tensor, f"tensor {text(name)!r}")
            except UnsupportedTypeError as error:
                self.refusals.add(str(error), text(name), [unique])
        fed = [item for item in graph.input if item.name not in tensors]
        inputs = tuple(self._define(item.name, scope) for item in fed)

        # A hint must be in place before the nodes that depend on it are read.
        for item in (*fed, *graph.value_info, *graph.output):
            if item.name and item.name not in scope.values.parents:
                self.types.hint(self._reserve(item.name, scope), item.type)
        nodes = self._nodes(graph.node, scope)
        outputs = tuple(self._use(item.name, scope, "the graph's output") for item in graph.output)
        if "" in inputs + outputs:
            raise ModelError("an input or output of a graph has no name")
        return Body(inputs, outputs, tuple(nodes))

    def _nodes(self, protos: Sequence[NodeProto], scope: Scope) -> list[Node]:
        self._node_count += len(protos) + 1
        check_limit(self._node_count, MAX_NODES, "the number of nodes, with functions inlined,")
        check_limit(scope.depth, MAX_NESTING, "the nesting of graphs and functions")
        protos = ordered([with_arguments(proto, scope.arguments) for proto in protos])
        return [node for proto in protos for node in self._node(proto, scope)]

    def _node(self, proto: NodeProto, scope: Scope) -> list[Node]:
        """Return what stands for an ONNX node: itself, a function's nodes, or nothing."""
        domain = domain_name(proto.domain)
        node = Node(
            scope.origin[1] if scope.origin else scope.prefix + node_name(proto),
            operator_name(proto),
            scope.opsets.get(domain, 0),
            tuple(self._use(name, scope, proto) for name in proto.input),
            tuple(self._reserve(name, scope) for name in proto.output),
        )
        if (function := self._functions.called_by(proto)) is not None:
            inner = Scope(scope.opsets, prefix=f"{node.name}/", depth=scope.depth + 1)
            nodes = self._inlined(function, proto, node, replace(inner, origin=scope.origin))
        elif node.opset < 1:
            raise ModelError(f"{described(proto)} is in a domain that the model does not import")
        else:
            nodes = self._operator(proto, node, scope)
        for name in proto.output:
            self._define(name, scope)
        return nodes

    def _operator(self, proto: NodeProto, node: Node, scope: Scope) -> list[Node]:
        schema = find_schema(proto, node.opset)
        proto = _without_notes(proto)
        if schema:
            check_node(proto, schema, node.opset)
        try:
            if node.operator == "Constant":
                self._constant(proto, node, scope)
                return []
            need = _native_lack(proto, node, schema)
            if (
                need
                and schema
                and (nodes := self._expanded(proto, node, schema, scope)) is not None
            ):
                return nodes
            # Subgraphs are read even in a refused node, so that the message is complete.
            attributes = {text(a.name): self._attribute(a, proto, scope) for a in proto.attribute}
            if schema and node.operator in ("Loop", "Scan"):
                graph = next(item.g for item in proto.attribute if item.name == "body")
                attributes["empty_outputs"] = self._empty_outputs(graph, attributes["body"])
                attributes |= _declared_ranks(graph) if node.operator == "Loop" else {}
            node = replace(node, attributes=attributes)
        except UnsupportedTypeError as error:
            need = f"{node.operator} with {error}"
        if need:
            need = f"{scope.origin[0]}, which needs {need}" if scope.origin else need
            self.refusals.add(need, node.name, node.outputs)
        self.types.note(node, proto, schema)
        return [node]

    def _expanded(
        self, proto: NodeProto, node: Node, schema: Schema, scope: Scope
    ) -> list[Node] | None:
        function = standard_function(
            proto, schema, node.opset, lambda: [self.types.of(name) for name in node.inputs]
        )
        if function is None:
            return None
        # The caller's values stay visible, because SequenceMap's graph may use them.
        inner = Scope(
            scope.opsets,
            scope.values.new_child(),
            arguments=schema.defaults(),
            origin=scope.origin or (node.operator, node.name),
            depth=scope.depth + 1,
        )
        return self._inlined(function, proto, node, inner)

    def _inlined(
        self, function: FunctionProto, proto: NodeProto, call: Node, scope: Scope
    ) -> list[Node]:
        if len(call.inputs) > len(function.input) or any(call.outputs[len(function.output) :]):
            raise ModelError(f"{described(proto)} has more inputs or outputs than its function")
        self._inlined_bytes += function.ByteSize() + proto.ByteSize()
        check_limit(self._inlined_bytes, MAX_INLINED_BYTES, "the size of inlined functions")
        scope = replace(scope, opsets=scope.opsets | opset_versions(function.opset_import))
        scope.arguments.update((a.name, a) for a in (*function.attribute_proto, *proto.attribute))
        scope.values.update(dict.fromkeys(function.input, ""))
        scope.values.update(zip(function.input, call.inputs, strict=False))
        results = [pair for pair in zip(function.output, call.outputs, strict=False) if pair[1]]
        scope.reserved.update(results)
        nodes = self._nodes(function.node, scope)
        for formal, actual in results:
            value = self._use(formal, scope, proto)
            if not value:
                raise ModelError(f"{described(proto)} returns an input that was left out")
            if value != actual:
                opset = scope.opsets.get("", defs.onnx_opset_version())
                nodes.append(Node(call.name, "Identity", opset, (value,), (actual,)))
                identity = NodeProto(op_type="Identity")
                self.types.note(nodes[-1], identity, find_schema(identity, opset))
        return nodes

    def _constant(self, proto: NodeProto, node: Node, scope: Scope) -> None:
        if len(proto.attribute) != 1:
            raise ModelError(f"{described(proto)} must have exactly one attribute")
        kind = proto.attribute[0].type
        if kind in (AttributeProto.STRING, AttributeProto.STRINGS):
            element_type(TensorProto.STRING, described(proto))
        value = self._attribute(proto.attribute[0], proto, scope)
        if not isinstance(value, Initializer):
            is_float = kind in (AttributeProto.FLOAT, AttributeProto.FLOATS)
            array = np.array(value, np.float32 if is_float else np.int64)
            value = Initializer(array, array.dtype, array.shape)
        self.initializers[node.outputs[0]] = value

    def _attribute(self, attribute: AttributeProto, proto: NodeProto, scope: Scope) -> Any:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return list(attribute.floats)
            case AttributeProto.STRING:
                return text(attribute.s)
            case AttributeProto.STRINGS:
                return [text(item) for item in attribute.strings]
            case AttributeProto.TENSOR:
                return self._tensors.read(attribute.t, described(proto))
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.read(attribute.sparse_tensor, described(proto))
            case AttributeProto.GRAPH:
                values = scope.values.new_child()
                inner = replace(scope, values=values, reserved={}, depth=scope.depth + 1)
                self._hint_body_inputs(attribute.g, proto, inner)
                return self._body(attribute.g, inner)
            case AttributeProto.TYPE_PROTO:
                # Only Optional has one, and an empty optional is the same whatever its type.
                return attribute.tp.WhichOneof("value") or ""
            case AttributeProto.UNDEFINED:
                raise ModelError(
                    f"attribute {text(attribute.name)!r} of {described(proto)} has no type"
                )
        kind = AttributeProto.AttributeType.Name(attribute.type)
        raise UnsupportedTypeError(f"an attribute of the type {kind}")

    def _empty_outputs(self, graph: GraphProto, body: Body) -> list[Initializer | str]:
        """What each output of a body stacks up to in no iterations, or "" if that is unknown."""
        outputs = zip(body.outputs, graph.output, strict=True)
        return [self.types.empty_stack(name, item.type) or "" for name, item in outputs]

    def _hint_body_inputs(self, graph: GraphProto, proto: NodeProto, scope: Scope) -> None:
        """A body need not declare its inputs' types. They are those of its node's last inputs."""
        for item, operand in zip(graph.input[::-1], proto.input[::-1], strict=False):
            self.types.resembles(self._reserve(item.name, scope), self._use(operand, scope, proto))

    def _reserve(self, name: str, scope: Scope) -> str:
        """Return the unique name that a value of this scope has, or will have."""
        if name and name not in scope.reserved:
            unique = stem = text(name)
            while unique in self._name_counts:
                self._name_counts[stem] += 1
                unique = f"{stem}#{self._name_counts[stem]}"
            self._name_counts[unique] = 1
            scope.reserved[name] = unique
        return name and scope.reserved[name]

    def _define(self, name: str, scope: Scope) -> str:
        check_name(text(name))
        if name and name in scope.values.maps[0]:
            raise ModelError(f"the value {text(name)!r} is defined twice")
        scope.values[name] = self._reserve(name, scope)
        return scope.values[name]

    def _use(self, name: str, scope: Scope, user: NodeProto | str) -> str:
        try:
            return name and scope.values[name]
        except KeyError:
            who = user if isinstance(user, str) else described(user)
            raise ModelError(f"{who} needs {text(name)!r}, which nothing defines") from None


def _declared_ranks(body: GraphProto) -> dict[str, int]:
    """ONNX Runtime gives a loop's counter and condition an axis if the body declares any."""
    types = (item.type.tensor_type for item in body.input)
    declared = zip(("counter_rank", "condition_rank"), types, strict=False)
    return {key: min(len(t.shape.dim), 1) for key, t in declared if t.HasField("shape")}


def _native_lack(proto: NodeProto, node: Node, schema: Schema | None) -> str | None:
    """Name what keeps a node from running as it is, if anything does."""
    for attribute in proto.attribute:
        if schema and attribute.name in TYPE_ATTRIBUTES and attribute.i:
            element_type(attribute.i, described(proto))
    if node.operator in registry.CONTROL_OPERATORS and not schema:
        return node.operator
    return registry.lack(node.operator, node.opset, (text(item.name) for item in proto.attribute))


def _without_notes(proto: NodeProto) -> NodeProto:
    """Leave out the attributes that mean nothing to a result, and that ONNX Runtime lets pass."""
    takes_any = proto.op_type in _WITH_UNCHECKED_ATTRIBUTES

    def is_note(name: str) -> bool:
        if takes_any:
            return name not in _NORMALIZATION_ATTRIBUTES
        return name.startswith("__") or name == MEMORY_HINT

    kept = [item for item in proto.attribute if not is_note(text(item.name))]
    if len(kept) == len(proto.attribute):
        return proto
    fields = {
        name: getattr(proto, name) for name in ("name", "domain", "op_type", "input", "output")
    }
    return NodeProto(**fields, attribute=kept)
