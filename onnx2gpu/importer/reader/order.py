"""Putting nodes in an order that they can run in, and dropping those that nothing needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx import GraphProto, NodeProto

from onnx2gpu.importer.reader.schemas import described
from onnx2gpu.model import Body
from onnx2gpu_runtime.errors import ModelError


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def ordered(unordered: Sequence[NodeProto]) -> list[NodeProto]:
    """Sort topologically. Nodes that are in order already stay as they are."""
    nodes = list(unordered)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}

    def needs(index: int) -> Iterator[int]:
        return (producers[name] for name in _reads(nodes[index]) if name in producers)

    placed: dict[int, NodeProto] = {}
    started: set[int] = set()
    for root in range(len(nodes)):
        stack = [] if root in placed else [(root, needs(root))]
        while stack:
            index, waiting_for = stack[-1]
            started.add(index)
            needed = next((item for item in waiting_for if item not in placed), None)
            if needed is None:
                placed[index] = nodes[index]
                stack.pop()
            elif needed in started:
                raise ModelError(f"the graph has a cycle through {described(nodes[needed])}")
            else:
                stack.append((needed, needs(needed)))
    return list(placed.values())


def _reads(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the outer values that its subgraphs use."""
    yield from node.input
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(item.values.name for item in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)
        yield from (item.name for item in graph.output if item.name not in own)


def pruned(body: Body, live: set[str]) -> Body:
    """Drop the nodes that no output needs, and add to `live` the values that the rest use."""
    live.update(body.outputs)
    kept = []
    for node in reversed(body.nodes):
        if live.isdisjoint(node.outputs):
            continue
        live.update(filter(None, node.inputs))
        inner = {k: pruned(v, live) for k, v in node.attributes.items() if isinstance(v, Body)}
        kept.append(replace(node, attributes=node.attributes | inner) if inner else node)
    return replace(body, nodes=tuple(reversed(kept)))
