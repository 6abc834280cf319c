"""A whole ONNX model as a `Model`."""

import os
from collections.abc import Iterable
from pathlib import Path

from onnx import GraphProto, ModelProto, ValueInfoProto, defs, version_converter

from onnx2gpu.files import StrPath, read_file
from onnx2gpu.importer.reader.external import ExternalData
from onnx2gpu.importer.reader.functions import LocalFunctions
from onnx2gpu.importer.reader.graphs import GraphReader
from onnx2gpu.importer.reader.order import ordered, pruned, subgraphs
from onnx2gpu.importer.reader.schemas import check_node, find_schema, opset_versions
from onnx2gpu.importer.reader.tensors import Tensors, UnsupportedTypeError, read_port
from onnx2gpu.importer.reader.text import NATIVE_ERRORS, one_line, text
from onnx2gpu.importer.reader.wire import parse_without_weights
from onnx2gpu.model import Metadata, Model, Port
from onnx2gpu.model.formats import HEAD_LENGTH, refuse_lookalike
from onnx2gpu.model.stored import record_digests
from onnx2gpu_runtime.errors import InputError, ModelError, UnsupportedError

_OLDEST_OPSET = 7
_FIRST_IR_WITH_OPSETS = 3
_FIRST_IR_WITH_OVERRIDES = 4


def read_onnx(source: StrPath | bytes | ModelProto) -> Model:
    """Read and check a model. A `ModelProto` is left as it is."""
    return read_onnx_and_data_files(source)[0]


def read_onnx_and_data_files(source: StrPath | bytes | ModelProto) -> tuple[Model, list[Path]]:
    """Also return the files that hold the model's external data."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    content = read_file(path) if path else source
    if isinstance(content, bytes):
        refuse_lookalike(content[:HEAD_LENGTH])
        proto, external = parse_without_weights(content), ExternalData(path, content)
    elif isinstance(content, ModelProto):
        proto, external = content, ExternalData(None, b"")
    else:
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    model = read_proto(proto, external)
    for data in external.files.values():
        record_digests(data)
    return model, list(external.files)


def read_proto(proto: ModelProto, external: ExternalData) -> Model:
    """Read a model whose large tensors come from `external`."""
    if not proto.graph.output:
        raise ModelError("this is not an ONNX model, or it is truncated: no graph has an output")
    functions = LocalFunctions(proto)
    functions.check_size(proto.graph.node)
    graph, opsets = _supported_graph(proto)
    reader = GraphReader(Tensors(external), functions)
    live: set[str] = set()
    body = pruned(reader.main_body(graph, opsets), live)

    fed = set(body.inputs)
    defaulted = [item for item in graph.input if text(item.name) not in fed]
    overridable = defaulted if proto.ir_version >= _FIRST_IR_WITH_OVERRIDES else []
    live.update(fed, (text(item.name) for item in overridable))
    ports = [
        _ports(items, reader)
        for items in ([i for i in graph.input if text(i.name) in fed], graph.output, overridable)
    ]
    reader.refusals.raise_if_needed(live)
    initializers = {name: value for name, value in reader.initializers.items() if name in live}
    return Model(ports[0], ports[1], body, initializers, ports[2], _metadata(proto))


def _ports(items: Iterable[ValueInfoProto], reader: GraphReader) -> tuple[Port, ...]:
    ports = []
    for item in items:
        name = text(item.name)
        kind = item.type.WhichOneof("value")
        declared = item.type.tensor_type.elem_type if kind == "tensor_type" else kind
        try:
            ports.append(read_port(name, item.type if declared else reader.types.of(name)))
        except UnsupportedTypeError as error:
            reader.refusals.add(str(error), name, [name])
    return tuple(ports)


def _supported_graph(proto: ModelProto) -> tuple[GraphProto, dict[str, int]]:
    """Return the graph in an opset that the operators are written for, and its opsets."""
    opsets = opset_versions(proto.opset_import)
    if not opsets and proto.ir_version < _FIRST_IR_WITH_OPSETS:
        opsets = {"": 1}
    if not opsets:
        raise ModelError("the model imports no opset: it may be truncated")
    opset, newest = opsets.get("", _OLDEST_OPSET), defs.onnx_opset_version()
    if opset > newest:
        raise UnsupportedError(f"the model has opset {opset}, but onnx knows only up to {newest}")
    if opset < 1:
        raise ModelError(f"the model has the impossible opset {opset}")
    if opset >= _OLDEST_OPSET:
        return proto.graph, opsets
    changed = _changed_since(proto.graph, opset)
    return _upgraded(proto, opset, changed) if changed else proto.graph, opsets | {
        "": _OLDEST_OPSET
    }


def _changed_since(graph: GraphProto, opset: int) -> set[str]:
    """Return the operators whose meaning in an old opset is not that in the oldest supported."""
    changed = set()
    for node in ordered(graph.node):
        old, new = find_schema(node, opset), find_schema(node, _OLDEST_OPSET)
        if old and new and not old.original.domain:
            # The converter trusts its input.
            check_node(node, old, opset)
            if old.original.since_version != new.original.since_version:
                changed.add(node.op_type)
        for inner in subgraphs(node):
            changed |= _changed_since(inner, opset)
    return changed


def _upgraded(proto: ModelProto, opset: int, changed: set[str]) -> GraphProto:
    old = ModelProto(ir_version=max(proto.ir_version, _FIRST_IR_WITH_OVERRIDES), graph=proto.graph)
    old.opset_import.extend(proto.opset_import)
    if not old.opset_import:
        old.opset_import.add(version=opset)
    del old.graph.node[:]
    old.graph.node.extend(ordered(proto.graph.node))
    try:
        return version_converter.convert_version(old, _OLDEST_OPSET).graph
    except NATIVE_ERRORS as error:
        raise UnsupportedError(
            f"cannot bring {', '.join(sorted(changed))} from opset {opset} to {_OLDEST_OPSET}, "
            f"the oldest supported: {one_line(error)}"
        ) from error


def _metadata(proto: ModelProto) -> Metadata:
    return Metadata(
        producer_name=text(proto.producer_name),
        graph_name=text(proto.graph.name),
        graph_description=text(proto.graph.doc_string),
        domain=text(proto.domain),
        description=text(proto.doc_string),
        version=proto.model_version,
        custom_metadata_map={text(item.key): text(item.value) for item in proto.metadata_props},
    )
