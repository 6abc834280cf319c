"""Applies a rule to every node of a graph."""

from collections.abc import Callable, Sequence

from onnx2gpu.graph.tensor import Tensor, ancestry, origin

Rule = Callable[[Tensor], Tensor]
"""Gives a node's replacement, or the node itself. Its inputs have been rewritten already."""


def rewrite(outputs: Sequence[Tensor], rule: Rule) -> list[Tensor]:
    """The same outputs, of a graph in which only what must change is new."""
    new: dict[Tensor, Tensor] = {}
    token = origin.set("")
    try:
        for node in ancestry(outputs):
            inputs = tuple([new[x] for x in node.inputs])
            origin.set(node.origin)
            new[node] = rule(node if inputs == node.inputs else node.with_inputs(inputs))
    finally:
        origin.reset(token)
    return [new[x] for x in outputs]
