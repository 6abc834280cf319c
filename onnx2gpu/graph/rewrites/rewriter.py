"""Applies a rule to the nodes of a graph."""

from collections.abc import Callable, Container, Sequence

from onnx2gpu.graph.tensor import Tensor, ancestry, origin

Rule = Callable[[Tensor], Tensor]
"""Gives a node's replacement, or the node itself. Its inputs have been rewritten already."""


def rewrite(
    outputs: Sequence[Tensor], rule: Rule, only: Container[Tensor] | None = None
) -> list[Tensor]:
    """The same outputs, after a rule has seen every node or `only` some."""
    return rewrite_each(outputs, lambda node: rule if only is None or node in only else None)


def rewrite_each(
    outputs: Sequence[Tensor], rule_for: Callable[[Tensor], Rule | None]
) -> list[Tensor]:
    """The same outputs, after each node has been given to its own rule, if it has one.

    All nodes with inputs are made anew, which keeps them in the model's order.
    """
    new: dict[Tensor, Tensor] = {}
    token = origin.set("")
    try:
        for node in ancestry(outputs):
            twin = node.with_inputs([new[x] for x in node.inputs]) if node.inputs else node
            if rule := rule_for(node):
                origin.set(node.origin)
                twin = rule(twin)
            new[node] = twin
    finally:
        origin.reset(token)
    return [new[x] for x in outputs]
