"""Traces as many nodes as can run without the host: up to control flow, or a size in data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx2gpu.execution.signature import Habits, Signature, Value
from onnx2gpu.graph.sizes import hint
from onnx2gpu.graph.tensor import MAX_SIZES, Input, Tensor, ancestry
from onnx2gpu.importer.tracer import NeedsHost, Traced, Tracer, operator_of
from onnx2gpu.model import Body, Node
from onnx2gpu_runtime.errors import UnsupportedError


def names_read(node: Node) -> Iterator[str]:
    """With those that its branches or its loop body read."""
    yield from node.inputs
    for body in node.attributes.values():
        if isinstance(body, Body):
            yield from body.outputs
            for inner in body.nodes:
                yield from names_read(inner)


class Lifetimes:
    def __init__(self, body: Body) -> None:
        self.body = body

    @cached_property
    def last_use(self) -> dict[str, int]:
        """For each name, the number of the last node that reads it. Outputs outlive them all."""
        uses = {name: i for i, node in enumerate(self.body.nodes) for name in names_read(node)}
        return uses | dict.fromkeys(self.body.outputs, len(self.body.nodes))


@dataclass(frozen=True)
class Trace:
    signature: Signature
    results: dict[str, Traced]
    """What later nodes need."""
    end: int
    """The first node that is not included."""
    read_back: frozenset[str]
    """The results that the host needs next."""
    hands_over: bool
    """Whether the node at `end` is run by the host."""


def trace_segment(
    lifetimes: Lifetimes,
    start: int,
    values: Mapping[str, Value],
    constants: Callable[[str], Tensor],
    habits: Habits,
    pinned: set[str],
) -> Trace:
    """`pinned` grows by the values that turn out to be needed on the host."""
    while True:
        signature = Signature(values, habits, frozenset(pinned))
        tracer, end, needed = _trace_until_stuck(
            lifetimes.body, start, signature, values, constants
        )
        missing = _small_sources(needed, signature) - pinned
        if not missing:
            break
        pinned |= missing

    signature.seal()
    nodes = lifetimes.body.nodes
    hands_over = end < len(nodes) and operator_of(nodes[end]).place != "device"
    results = {k: v for k, v in tracer.values.items() if lifetimes.last_use.get(k, -1) >= end}
    if hands_over:
        is_host = operator_of(nodes[end]).place == "host"
        return Trace(signature, results, end, frozenset(nodes[end].inputs * is_host), True)
    computed = {name: x for name, x in needed.items() if name not in values}
    if end == start < len(nodes) and not computed:
        raise UnsupportedError(f"node {nodes[end].name!r} needs too large a tensor on the host")
    return Trace(signature, results | computed, end, frozenset(computed), False)


def _trace_until_stuck(
    body: Body,
    start: int,
    signature: Signature,
    values: Mapping[str, Value],
    constants: Callable[[str], Tensor],
) -> tuple[Tracer, int, dict[str, Tensor]]:
    tracer = Tracer(lambda name: signature[name] if name in values else constants(name))
    for number in range(start, len(body.nodes)):
        before = len(tracer.values)
        try:
            tracer.trace(body.nodes[number])
        except NeedsHost as stop:
            while len(tracer.values) > before:  # the part of a branch that was traced
                tracer.values.popitem()
            return tracer, number, stop.values
    return tracer, len(body.nodes), {}


def _small_sources(needed: Mapping[str, Tensor], signature: Signature) -> set[str]:
    """The arguments that the host could compute the needed tensors from, with no dispatch."""
    names = set()
    for tensor in needed.values():
        sources = ancestry([tensor], lambda x: False)
        if isinstance(tensor, Input) or all(hint(x.size) <= MAX_SIZES for x in sources):
            names |= {signature.inputs[x][0] for x in sources if isinstance(x, Input)}
    return names
