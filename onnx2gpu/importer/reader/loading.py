"""A whole ONNX model as a `Model`."""

import os
from collections.abc import Iterable
from pathlib import Path

from onnx import ModelProto, ValueInfoProto, defs

from onnx2gpu.files import StrPath, read_file
from onnx2gpu.importer.checks import check_model
from onnx2gpu.importer.reader.element_types import output_types
from onnx2gpu.importer.reader.external import ExternalData
from onnx2gpu.importer.reader.functions import LocalFunctions
from onnx2gpu.importer.reader.graphs import GraphReader
from onnx2gpu.importer.reader.order import pruned
from onnx2gpu.importer.reader.schemas import opset_versions
from onnx2gpu.importer.reader.tensors import Tensors, UnsupportedTypeError, read_port
from onnx2gpu.importer.reader.wire import parse_without_weights
from onnx2gpu.importer.text import text
from onnx2gpu.model import Metadata, Model, Port
from onnx2gpu.model.formats import HEAD_LENGTH, refuse_lookalike
from onnx2gpu.model.stored import record_digests
from onnx2gpu_runtime.errors import InputError, ModelError, UnsupportedError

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
    graph, opsets = proto.graph, _opsets(proto)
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
    initializers = {name: value for name, value in reader.initializers.items() if name in live}
    model = Model(ports[0], ports[1], body, initializers, ports[2], _metadata(proto))
    check_model(model, reader.refusals, output_types)
    reader.refusals.raise_if_needed(live)
    return model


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


def _opsets(proto: ModelProto) -> dict[str, int]:
    opsets = opset_versions(proto.opset_import)
    if not opsets and proto.ir_version < _FIRST_IR_WITH_OPSETS:
        opsets = {"": 1}
    if not opsets:
        raise ModelError("the model imports no opset: it may be truncated")
    # As in ONNX Runtime, a domain that it knows need not be imported, and is then at its newest.
    newest = defs.onnx_opset_version()
    opsets = {"": newest, "ai.onnx.ml": defs.onnx_ml_opset_version(), "com.microsoft": 1} | opsets
    if (opset := opsets[""]) > newest:
        raise UnsupportedError(f"the model has opset {opset}, but onnx knows only up to {newest}")
    if opset < 1:
        raise ModelError(f"the model has the impossible opset {opset}")
    return opsets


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
