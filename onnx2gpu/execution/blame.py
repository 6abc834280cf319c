"""When a run fails, tells whether the caller's inputs are the cause, and which of them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx2gpu.importer.tracer import NodeError
from onnx2gpu.model import Body, Model, Port, bodies_of
from onnx2gpu_runtime.errors import Error, InputError, ModelError


class IndexOutOfRange(InputError):
    """In one of `nodes`, which share a kernel."""

    def __init__(self, index: int, length: int, nodes: Collection[str]) -> None:
        places = " or ".join(map(repr, nodes))
        super().__init__(
            f"index {index} is out of range for an axis of length {length}, in node {places}"
        )
        self.index, self.nodes = index, nodes


def explained(error: NodeError | IndexOutOfRange, model: Model, feed: Mapping[str, Any]) -> Error:
    """The error for the caller, who gave a `feed` that passed the checks of its ports."""
    if isinstance(error, IndexOutOfRange):
        ports = _inputs_reaching(error.nodes, model, feed)
        integers = [port for port in ports if port.dtype.kind in "iu"]
        holders = [port for port in integers if _holds(feed[port.name], error.index)]
        names = " or ".join(repr(port.name) for port in holders or integers or ports)
        return InputError(f"input {names}: {error}" if names else str(error))

    suspects = _suspects(error, _inputs_reaching([error.node], model, feed), feed)
    if not suspects:
        return ModelError(str(error))
    if cause := _disagreement(model, feed):
        return InputError(f"{cause}, and {error}")
    described = " with ".join(_described(port, feed[port.name]) for port in suspects)
    return InputError(f"the model cannot take {described}: {error}")


def _suspects(error: NodeError, ports: list[Port], feed: Mapping[str, Any]) -> list[Port]:
    """Those of a node's inputs that it might have taken with another shape or other values."""
    open_ports = [port for port in ports if _is_open(port)]
    if error.compared_sizes is None:
        return open_ports
    if error.compared_sizes:  # which come from shapes, from integers, or else from data
        return [port for port in ports if _is_open(port) or port.dtype.kind == "i"] or ports
    # A trace takes ranks and empty axes as fixed, so it compares no formulas for them.
    return [port for port in open_ports if port.shape is None or _is_empty(feed[port.name])]


def _inputs_reaching(nodes: Collection[str], model: Model, feed: Mapping[str, Any]) -> list[Port]:
    """The inputs that the nodes of these names read, directly or through other nodes."""
    sources = {name: {name} for name in feed}
    found: set[str] = set()

    def sources_of(names: Collection[str]) -> set[str]:
        return set().union(*(sources.get(name, ()) for name in names))

    def follow(body: Body) -> None:
        for node in body.nodes:
            read = sources_of(node.inputs)
            for inner in bodies_of(node):
                sources.update(dict.fromkeys(inner.inputs, read))
                follow(inner)
                read = read | sources_of(inner.outputs)
            sources.update(dict.fromkeys(filter(None, node.outputs), read))
            if node.name in nodes:
                found.update(read)

    follow(model.body)
    return [port for port in model.inputs + model.overridable if port.name in found]


def _holds(value: Any, number: int) -> bool:
    return isinstance(value, np.ndarray) and bool((value == number).any())


def _is_open(port: Port) -> bool:
    return port.shape is None or not all(isinstance(length, int) for length in port.shape)


def _is_empty(value: Any) -> bool:
    return 0 in getattr(value, "shape", ())


def _described(port: Port, value: Any) -> str:
    return f"input {port.name!r}" + ("" if port.containers else f" of shape {tuple(value.shape)}")


def _disagreement(model: Model, feed: Mapping[str, Any]) -> str | None:
    """Describe an open dimension that has two lengths.

    This only explains a failure: exporters often give one name to unrelated dimensions.
    """
    seen: dict[str, tuple[str, int]] = {}
    for port in model.inputs:
        if port.containers or port.shape is None:
            continue
        for label, length in zip(port.shape, feed[port.name].shape, strict=True):
            if isinstance(label, str):
                name, first = seen.setdefault(label, (port.name, length))
                if first != length:
                    return (
                        f"the dimension {label!r} is {first} in input {name!r}, "
                        f"but {length} in input {port.name!r}"
                    )
    return None
