"""A `Model` as JSON and a list of arrays, and back. docs/model-format.md has the layout."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from onnx2gpu.limits import MAX_NESTING, MAX_NODES, MAX_RANK, check_limit
from onnx2gpu.model import Body, Initializer, Metadata, Model, Node, Port, check_name
from onnx2gpu.model.elements import array_view, dtype_named
from onnx2gpu.model.stored import Bytes, StoredArray
from onnx2gpu_runtime.plan import Array

T = TypeVar("T")


def encode(model: Model) -> tuple[bytes, list[Array | StoredArray]]:
    """Return the JSON, and the arrays that it refers to by index."""
    arrays: list[Array | StoredArray] = []

    def constant(value: Initializer) -> dict[str, Any]:
        arrays.append(value.data)
        return {"index": len(arrays) - 1, "dtype": value.dtype.name, "shape": value.shape}

    def attribute(value: Any) -> Any:
        match value:
            case Initializer():
                return {"tensor": constant(value)}
            case Body():
                return {"body": body(value)}
            case list():
                return [attribute(item) for item in value]
            case float() if not math.isfinite(value):
                return {"float": str(value)}
        return value

    def node(value: Node) -> list[Any]:
        attributes = {name: attribute(item) for name, item in value.attributes.items()}
        return [value.name, value.operator, value.opset, value.inputs, value.outputs, attributes]

    def body(value: Body) -> dict[str, Any]:
        nodes = [node(item) for item in value.nodes]
        return {"inputs": value.inputs, "outputs": value.outputs, "nodes": nodes}

    def ports(values: tuple[Port, ...]) -> list[dict[str, Any]]:
        return [{**asdict(port), "dtype": port.dtype.name} for port in values]

    document = {
        "inputs": ports(model.inputs),
        "outputs": ports(model.outputs),
        "overridable": ports(model.overridable),
        "initializers": {name: constant(item) for name, item in model.initializers.items()},
        "body": body(model.body),
        "metadata": asdict(model.metadata),
        "precision": model.precision,
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode(), arrays


def decode(text: bytes, fetch: Callable[[int], tuple[Bytes, np.dtype[Any]]]) -> Model:
    """Rebuild a model. `fetch` gives the bytes of an array and the type they are stored in.

    JSON of the wrong form raises LookupError, TypeError, ValueError or RecursionError.
    """
    return _Decoder(fetch).model(json.loads(text))


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"found {type(value).__name__} in place of {kind.__name__}")
    return value


def _tuple(values: Any, kind: type[T]) -> tuple[T, ...]:
    return tuple([typed(value, kind) for value in typed(values, list)])


def _port(entry: Any) -> Port:
    name, shape = typed(entry["name"], str), entry["shape"]
    if shape is not None:
        shape = tuple(typed(shape, list))
        check_limit(len(shape), MAX_RANK, f"the rank of {name!r}")
        if any(typed(size, int) < 0 for size in shape if not isinstance(size, str | None)):
            raise ValueError(f"{name!r} has a negative length")
    containers = tuple(typed(entry["containers"], list))
    check_limit(len(containers), MAX_NESTING, f"the nesting of {name!r}")
    if not set(containers) <= {"optional", "seq"}:
        raise ValueError(f"{name!r} is in an unknown container")
    return Port(name, dtype_named(entry["dtype"]), shape, containers)


def _metadata(entry: Any) -> Metadata:
    defaults = asdict(Metadata())
    metadata = Metadata(**{key: typed(entry[key], type(defaults[key])) for key in defaults})
    _tuple(list(metadata.custom_metadata_map.values()), str)
    return metadata


class _Decoder:
    """Checks as it goes that each value is defined once, and before it is used."""

    def __init__(self, fetch: Callable[[int], tuple[Bytes, np.dtype[Any]]]) -> None:
        self._fetch = fetch
        self._defined: set[str] = set()
        self._visible = {""}
        self._node_count = 0

    def model(self, entry: Any) -> Model:
        constants = typed(entry["initializers"], dict)
        initializers = {
            name: self._constant(constants[name]) for name in self._define([*constants])
        }
        inputs, outputs, overridable = (
            tuple(_port(port) for port in typed(entry[key], list))
            for key in ("inputs", "outputs", "overridable")
        )
        body = self._body(entry["body"], depth=0)
        if (
            body.inputs != tuple(port.name for port in inputs)
            or body.outputs != tuple(port.name for port in outputs)
            or any(port.name not in initializers for port in overridable)
        ):
            raise ValueError("the inputs and outputs are not those of the graph")
        precision = entry["precision"]
        if precision not in ("fp32", "fp16"):
            raise ValueError("the precision is unknown")
        metadata = _metadata(entry["metadata"])
        return Model(inputs, outputs, body, initializers, overridable, metadata, precision)

    def _define(self, entry: Any) -> tuple[str, ...]:
        names = _tuple(entry, str)
        for name in filter(None, names):
            check_name(name)
            if name in self._defined:
                raise ValueError(f"{name!r} is defined twice")
            self._defined.add(name)
            self._visible.add(name)
        return names

    def _use(self, entry: Any) -> tuple[str, ...]:
        for name in typed(entry, list):
            if name not in self._visible:
                raise ValueError(f"{name!r} is not defined")
        return tuple(entry)

    def _body(self, entry: Any, depth: int) -> Body:
        self._node_count += len(typed(entry["nodes"], list))
        check_limit(self._node_count, MAX_NODES, "the number of nodes")
        check_limit(depth, MAX_NESTING, "the nesting of graphs")
        inputs = self._define(entry["inputs"])
        nodes = tuple(self._node(node, depth) for node in entry["nodes"])
        outputs = self._use(entry["outputs"])
        if "" in outputs:
            raise ValueError("an output has no name")
        self._visible.difference_update(inputs, *(node.outputs for node in nodes))
        self._visible.add("")
        return Body(inputs, outputs, nodes)

    def _node(self, entry: Any, depth: int) -> Node:
        name, operator, opset, inputs, outputs, encoded = typed(entry, list)
        attributes = {
            key: [self._attribute(item, depth) for item in value]
            if isinstance(value, list)
            else self._attribute(value, depth)
            for key, value in typed(encoded, dict).items()
        }
        header = typed(name, str), typed(operator, str), typed(opset, int)
        return Node(*header, self._use(inputs), self._define(outputs), attributes)

    def _attribute(self, entry: Any, depth: int) -> Any:
        if type(entry) in (int, float, str):
            return entry
        match entry:
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"tensor": tensor}:
                return self._constant(tensor)
            case {"body": body}:
                return self._body(body, depth + 1)
        raise ValueError("an attribute is of an unknown kind")

    def _constant(self, entry: Any) -> Initializer:
        dtype, shape = dtype_named(entry["dtype"]), _tuple(entry["shape"], int)
        raw, stored = self._fetch(typed(entry["index"], int))
        halved = dtype == np.float32 and stored == np.float16
        data = array_view(raw, stored if halved else dtype, shape, "a constant")
        if data.dtype != stored:
            raise ValueError(f"a constant of type {dtype} is stored as {stored}")
        return Initializer(data, dtype, shape)
