"""Which values of a model each value is computed from, through branches and loops too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from onnx2gpu.model import Body, Node, bodies_of


class Dataflow:
    def __init__(self, body: Body) -> None:
        self.nodes = list(_all_nodes(body))
        """Those of every body. Each comes after the nodes that it reads."""
        self.bodies = [body, *(inner for node in self.nodes for inner in bodies_of(node))]
        self.producer: dict[str, Node] = {}
        """Of each value that a node computes. Branches and loops only pass theirs on."""
        self.sources: dict[str, list[str]] = defaultdict(list)
        self.readers: dict[str, list[str]] = defaultdict(list)
        for node in self.nodes:
            if bodies := bodies_of(node):
                links = [link for inner in bodies for link in _links(node, inner)]
            else:
                links = [(source, result) for result in node.outputs for source in node.inputs]
                self.producer.update(dict.fromkeys(filter(None, node.outputs), node))
            for source, result in filter(all, links):
                self.sources[result].append(source)
                self.readers[source].append(result)

    def upstream(self, values: Iterable[str], is_last: Callable[[str], bool]) -> set[str]:
        """These values and their sources, as far as and including those that are last."""
        return _reachable(self.sources, values, is_last)

    def downstream(self, values: Iterable[str], is_last: Callable[[str], bool]) -> set[str]:
        """What is computed from these values, as far as and including those that are last."""
        first = [reader for value in values for reader in self.readers.get(value, ())]
        return _reachable(self.readers, first, is_last)

    def node_names(self, values: Iterable[str]) -> frozenset[str]:
        return frozenset(self.producer[value].name for value in values if value in self.producer)


def _all_nodes(body: Body) -> Iterator[Node]:
    for node in body.nodes:
        for inner in bodies_of(node):
            yield from _all_nodes(inner)
        yield node


def _links(node: Node, body: Body) -> Iterator[tuple[str, str]]:
    """How If, Loop or Scan passes values into a body, round it and out of it."""
    # A Loop's body takes a counter and a condition before the state, and gives a condition.
    state, results = body.inputs, body.outputs
    if node.operator == "Loop":
        state, results = state[2:], results[1:]
    yield from zip(node.inputs, body.inputs, strict=False)
    yield from zip(results, state, strict=False)
    yield from zip(results, node.outputs, strict=False)
    yield from zip(state, node.outputs, strict=False)  # after no iterations


def _reachable(
    edges: Mapping[str, Sequence[str]], first: Iterable[str], is_last: Callable[[str], bool]
) -> set[str]:
    found = set(first)
    pending = list(found)
    while pending:
        if not is_last(value := pending.pop()):
            new = set(edges.get(value, ())) - found
            found |= new
            pending += new
    return found
