"""Traces as many nodes as can run without the host: up to control flow, or a size in data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onnx2gpu.execution.arguments import MAX_PINNED, Arguments, Habits
from onnx2gpu.execution.signature import ARRAYS
from onnx2gpu.execution.values import Value
from onnx2gpu.graph.sizes import hint
from onnx2gpu.graph.tensor import MAX_SIZES, Constant, Input, Sizes, Tensor, ancestry
from onnx2gpu.importer.tracer import CALL_COUNTER, MEASURED, NeedsHost, Traced, Tracer, place_of
from onnx2gpu.model import Body, Node, bodies_of
from onnx2gpu_runtime.errors import UnsupportedError


@dataclass(frozen=True)
class Trace:
    arguments: Arguments
    results: dict[str, Traced]
    """What later nodes need."""
    end: int
    """The first node that is not included."""
    read_back: frozenset[str]
    """The results that the host needs next."""
    hands_over: bool
    """Whether the node at `end` is run by the host."""


class _Attempt(NamedTuple):
    arguments: Arguments
    traced: dict[str, Traced]
    end: int
    needed: dict[str, Tensor]
    """What the node at `end` must know the elements of."""


def last_uses(body: Body) -> dict[str, int]:
    """For each name, the number of the last node that reads it. Outputs outlive them all."""
    uses = {name: i for i, node in enumerate(body.nodes) for name in _names_read(node)}
    return uses | dict.fromkeys(body.outputs, len(body.nodes))


def _names_read(node: Node) -> Iterator[str]:
    """With those that its branches or its loop body read."""
    yield from node.inputs
    for body in bodies_of(node):
        yield from body.outputs
        for inner in body.nodes:
            yield from _names_read(inner)


def trace_segment(
    body: Body,
    start: int,
    last_use: Mapping[str, int],
    values: Mapping[str, Value],
    constants: Callable[[str], Tensor],
    habits: Habits,
    pinned_before: frozenset[str],
) -> Trace:
    """Pin the small arguments that the host needs, for as long as that takes the trace further."""

    def attempt(pinned: frozenset[str]) -> _Attempt:
        arguments = Arguments(values, habits, pinned)
        tracer = Tracer(
            lambda name: arguments[name] if name in values else constants(name), arguments.scope
        )
        return _Attempt(arguments, tracer.values, *_trace_until_stuck(tracer, body, start))

    best = attempt(frozenset(name for name in pinned_before if _is_small(values.get(name))))
    while sources := _small_sources(best):
        further = attempt(best.arguments.pinned | sources)
        if further.end == best.end and further.needed.keys() >= best.needed.keys():
            break
        best = further

    arguments, traced, end, needed = best
    results = {name: x for name, x in traced.items() if last_use.get(name, -1) >= end}
    if end == len(body.nodes):
        return Trace(arguments, results, end, frozenset(), hands_over=False)
    node = body.nodes[end]
    if (place := place_of(node)) != "device":
        read_back = frozenset(node.inputs if place == "host" else ())
        return Trace(arguments, results, end, read_back, hands_over=True)
    computed = {name: x for name, x in needed.items() if not isinstance(x, Input)}
    if end == start and not computed:
        raise UnsupportedError(f"node {node.name!r} needs too large a tensor on the host")
    return Trace(arguments, {**results, **computed}, end, frozenset(computed), hands_over=False)


def _trace_until_stuck(tracer: Tracer, body: Body, start: int) -> tuple[int, dict[str, Tensor]]:
    for number in range(start, len(body.nodes)):
        before = len(tracer.values)
        try:
            tracer.trace(body.nodes[number])
        except NeedsHost as stop:
            while len(tracer.values) > before:  # the part of a branch that was traced
                tracer.values.popitem()
            needed = stop.values.items()
            return number, {k: x for k, x in needed if not isinstance(x, Constant | Sizes)}
    return len(body.nodes), {}


def _is_small(value: Value) -> bool:
    return isinstance(value, ARRAYS) and value.size <= MAX_PINNED


def _small_sources(attempt: _Attempt) -> set[str]:
    """The arguments that the host might compute the needed tensors from, with no dispatch."""
    names, places = attempt.arguments.names, attempt.arguments.places
    found = set()
    for name, tensor in attempt.needed.items():
        if name.startswith(MEASURED) and not isinstance(tensor, Input):
            continue  # it derives from data, which is the device's to work on
        sources = ancestry([tensor])
        inputs = [x for x in sources if isinstance(x, Input)]
        is_small = all(hint(x.size) <= MAX_SIZES for x in sources)
        is_few = all(hint(x.size) <= MAX_PINNED for x in inputs)
        named = {names[places[x]] for x in inputs}
        # The counter is set after a plan is found, so formulas would never see it change.
        if CALL_COUNTER not in named and (isinstance(tensor, Input) or (is_small and is_few)):
            found |= named
    return found
