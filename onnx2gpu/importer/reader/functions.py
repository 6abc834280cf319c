"""A model's own functions, and how large the model becomes when they are inlined."""

from collections.abc import Iterable

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from onnx2gpu.importer.reader.order import subgraphs
from onnx2gpu.importer.reader.schemas import described, domain_name
from onnx2gpu.limits import MAX_NESTING, MAX_NODES, check_limit
from onnx2gpu_runtime.errors import ModelError


class LocalFunctions:
    def __init__(self, model: ModelProto) -> None:
        self._functions = {
            (domain_name(function.domain), function.name, function.overload): function
            for function in model.functions
        }
        self._sizes: dict[int, int | None] = {}

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((domain_name(node.domain), node.op_type, node.overload))

    def check_size(self, nodes: Iterable[NodeProto], depth: int = 0) -> int:
        """Count nodes without inlining, so that calls that multiply are refused at once."""
        check_limit(depth, MAX_NESTING, "the nesting of graphs and functions")
        size = 0
        for node in nodes:
            size += 1 + sum(self.check_size(graph.node, depth + 1) for graph in subgraphs(node))
            if (function := self.called_by(node)) is not None:
                size += self._function_size(function, node, depth + 1)
            check_limit(size, MAX_NODES, "the number of nodes, with functions inlined,")
        return size

    def _function_size(self, function: FunctionProto, call: NodeProto, depth: int) -> int:
        if id(function) not in self._sizes:
            self._sizes[id(function)] = None
            self._sizes[id(function)] = self.check_size(function.node, depth)
        size = self._sizes[id(function)]
        if size is None:
            raise ModelError(f"{described(call)} calls a function that is in a cycle of calls")
        return size


def with_arguments(node: NodeProto, arguments: dict[str, AttributeProto]) -> NodeProto:
    """Return a function's node with its references to the call's attributes filled in."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    result = NodeProto()
    result.CopyFrom(node)
    del result.attribute[:]
    for attribute in node.attribute:
        value = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if value is not None and isinstance(attribute.name, str):
            result.attribute.append(value)
            result.attribute[-1].name = attribute.name
    return result
