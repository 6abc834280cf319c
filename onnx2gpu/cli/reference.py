"""ONNX Runtime on the CPU, set up to be as exact as it can, for `verify` to compare with."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from onnx2gpu.cli.samples import feed_shapes, feed_text
from onnx2gpu.importer.reader.order import subgraphs
from onnx2gpu_runtime.errors import Error, InputError

_ONLY_FATAL = 4


class Reference:
    """Computes each node as it is written. A `ModelProto` may be changed."""

    def __init__(self, model: Path | onnx.ModelProto) -> None:
        onnxruntime = _onnxruntime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _ONLY_FATAL
        if isinstance(model, Path):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(model.parent.absolute()))
        with _reporting("open the model"):
            source, providers = _exact(model), ["CPUExecutionProvider"]
            self._session = onnxruntime.InferenceSession(source, options, providers)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        with _reporting(f"run the model on {feed_text(feed_shapes(feed))}"):
            return list(self._session.run(None, feed))


def _onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise Error("verify needs ONNX Runtime: pip install onnxruntime") from error
    except ImportError as error:
        raise Error(f"verify needs ONNX Runtime, which does not load: {error}") from error
    if onnxruntime.__name__ != "onnxruntime":
        raise Error("verify needs the real ONNX Runtime, so it cannot run under `onnx2gpu exec`")
    return onnxruntime


def _exact(model: Path | onnx.ModelProto) -> Path | bytes:
    """The model without `accuracy_level`, which lets MatMulNBits round its inputs to 8 bits."""
    proto = model
    if isinstance(proto, Path):
        proto = onnx.load(proto, "protobuf", load_external_data=False)
    changed = False
    for body in (proto.graph, *proto.functions):
        for node in _all_nodes(body.node):
            for attribute in list(node.attribute):
                if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                    node.attribute.remove(attribute)
                    changed = True
    return model if isinstance(model, Path) and not changed else proto.SerializeToString()


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _all_nodes(graph.node)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions share no narrower base.
        cause = " ".join(str(error).split())
        raise InputError(f"ONNX Runtime cannot {action}: {cause}") from error
