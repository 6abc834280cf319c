"""A model as model.bin stores it: ONNX operators and their weights, as plain data.

Nothing here depends on a device or an input shape, and using it needs no `onnx` package.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from onnx2gpu.model.stored import StoredArray
from onnx2gpu_runtime.errors import UnsupportedError
from onnx2gpu_runtime.plan import Array

Precision: TypeAlias = Literal["fp32", "fp16"]
Dimension: TypeAlias = int | str | None
"""A fixed length, the name of an open one, or None for an open one without a name."""


def check_name(name: str) -> None:
    """Names with a NUL in them are kept for the values that running a model adds to it."""
    if "\0" in name:
        raise UnsupportedError(f"the name {name!r} has a NUL character in it")


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Dimension, ...] | None
    """None if even the rank is open. An output's shape is only a hint."""
    containers: tuple[Literal["optional", "seq"], ...] = ()
    """What the tensor is wrapped in, outermost first."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Tell whether a shape has this port's rank and fixed lengths."""
        if self.shape is None or self.shape == shape:
            return True
        if len(self.shape) != len(shape):
            return False
        axis = 0  # This runs on every call, and zip would double its time.
        for declared in self.shape:
            if type(declared) is int and declared != shape[axis]:
                return False
            axis += 1  # noqa: SIM113
        return True


@dataclass(frozen=True)
class Initializer:
    """A constant."""

    data: Array | StoredArray
    """Read-only. `np.asarray` gives the elements of either kind."""
    dtype: np.dtype[Any]
    """The type that the model declares. Float32 may be stored as float16, and 4-bit integers
    are stored two to a byte, the first in the low half."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Node:
    name: str
    """For messages: the ONNX node's name, or else that of its first output."""
    operator: str
    """Such as "Conv", or "com.microsoft.Gelu" outside the standard domain."""
    opset: int
    """The version of the operator's domain whose semantics apply."""
    inputs: tuple[str, ...]
    """An empty name stands for an optional input that is left out. Likewise in `outputs`."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    """Each is an int, a float, a str, a list of those, an `Initializer` or a `Body`."""


@dataclass(frozen=True, eq=False)
class Body:
    """Nodes in an order that they can run in: the main graph, a branch or a loop's body.

    Value names are unique in the whole model, and a body may use those of the bodies around it.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]


def bodies_of(node: Node) -> list[Body]:
    return [value for value in node.attributes.values() if isinstance(value, Body)]


def nodes_in(body: Body) -> Iterator[Node]:
    """Each node, after those of its own bodies."""
    for node in body.nodes:
        for inner in bodies_of(node):
            yield from nodes_in(inner)
        yield node


@dataclass(frozen=True)
class Metadata:
    """What the model says about itself, under ONNX Runtime's names."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Model:
    inputs: tuple[Port, ...]
    """Those that a caller must feed."""
    outputs: tuple[Port, ...]
    body: Body
    initializers: dict[str, Initializer]
    """Those of every body, and the values of Constant nodes."""
    overridable: tuple[Port, ...] = ()
    """Initializers that are listed as inputs too, which a caller may feed."""
    metadata: Metadata = field(default_factory=Metadata)
    precision: Precision = "fp32"
    """What a session uses unless it is told otherwise."""
