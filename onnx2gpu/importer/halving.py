"""Stores in half those constants of a model that lose nothing by it under fp16.

The rounding is for good, whereas a session can go back to float32. So a constant is halved only
if every use of it is known to be harmless.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32
from onnx2gpu.graph.half import has_tiny_channel, survives_half
from onnx2gpu.importer import operator_kinds as kinds
from onnx2gpu.importer.operator_kinds import Need
from onnx2gpu.importer.uses import Uses
from onnx2gpu.model import Model, Node

_MAX_OFFSET = 8
"""Of a constant's mean, in standard deviations. A normalisation would lay its rounding bare."""
_UNFORGIVING = kinds.COMPARISONS | kinds.EXPONENTIALS | {"TopK", "Unique"}


def with_halved_weights(model: Model) -> Model:
    uses = Uses(model)
    users = _users_of_weights(uses)
    halves = {}
    for name in users:
        data = np.asarray(model.initializers[name].data)
        if survives_half(data) and abs(data.mean()) <= _MAX_OFFSET * data.std():
            halves[name] = data.astype(FLOAT16), has_tiny_channel(data)

    unfit = {node.name for name in users.keys() - halves.keys() for node in users[name]}
    exact = uses.wide_values(half=True)
    wide = uses.flow.node_names(exact) | uses.before(unfit, Need.RANGE)
    # Elsewhere a tiny channel is a dead one. Here it may meet a huge operand, or be a whole row.
    sensitive = uses.after(wide | unfit, Need.RANGE)
    sensitive |= {node.name for node in uses.flow.nodes if node.operator in kinds.TABLES}

    initializers = dict(model.initializers)
    for name, (half, is_partly_tiny) in halves.items():
        names = {node.name for node in users[name]}
        counts = names & wide or (is_partly_tiny and names & sensitive) or name in exact
        if not counts and all(_forgives(node, uses) for node in users[name]):
            initializers[name] = replace(initializers[name], data=half)
    return replace(model, initializers=initializers)


def _users_of_weights(uses: Uses) -> dict[str, list[Node]]:
    """For the float32 constants that only products and look-ups read, the nodes that do."""
    users: dict[str, list[Node]] = defaultdict(list)
    flow, roots = uses.flow, uses.roots
    # What leaves a body has uses that are not listed here.
    others = {roots.get(name) for body in flow.bodies for name in body.outputs}
    for node in flow.nodes:
        harmless = kinds.inputs_at(node, kinds.WEIGHTS) + kinds.inputs_at(node, kinds.TABLES)
        for name in roots.keys() & node.inputs:
            users[roots[name]].append(node)
            if name not in harmless and node.operator not in kinds.MOVES | kinds.MEASURES:
                others.add(roots[name])
    constants = uses.model.initializers
    return {
        name: nodes
        for name, nodes in users.items()
        if name in constants and name not in others and constants[name].data.dtype == FLOAT32
    }


def _forgives(node: Node, uses: Uses) -> bool:
    """Whether the rows that a look-up gives are embeddings: only products and norms take them."""
    if node.operator != "Gather":
        return True
    flow, is_mixed = uses.flow, uses.absorbs(Need.RANGE)
    reached = flow.downstream(node.outputs, is_mixed).union(node.outputs)
    return all(
        (is_mixed(value) or value not in uses.model.body.outputs)
        and (value not in flow.producer or flow.producer[value].operator not in _UNFORGIVING)
        for value in reached
    )
