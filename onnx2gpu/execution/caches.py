"""Finds the inputs of a model that its calls append to or write into."""

from collections.abc import Iterator

from onnx2gpu.model import Body, Model, bodies_of

_SEQUENCE_AXIS = 2
_PAST_SEQUENCE_LENGTH = 8
_ATTENTION_CACHES = {
    "Attention": {4: 1, 5: 2},
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
    "com.microsoft.MultiHeadAttention": {6: 1, 7: 2},
}
"""By operator, the positions of its caches and of the outputs that continue them."""


def cache_axes(model: Model) -> dict[str, int]:
    """By input, the open axis along which an output is that input and more."""
    shapes = {port.name: port.shape for port in model.inputs if not port.containers}
    return {
        name: axis % len(shape)
        for name, axis in _continued(model.body)
        if (shape := shapes.get(name))
        and -len(shape) <= axis < len(shape)
        and not isinstance(shape[axis], int)
    }


def written_inputs(model: Model) -> set[str]:
    """The inputs that may be caches of fixed size."""
    positions = _ATTENTION_CACHES | {"TensorScatter": {0: 0}}
    nodes = model.body.nodes
    caches = {x.inputs[i] for x in nodes for i in positions.get(x.operator, ()) if x.inputs[i:]}
    return caches.intersection(port.name for port in model.inputs)


def counters(model: Model) -> set[str]:
    """The values that say how much of a shared buffer is in use."""
    nodes = (x for x in model.body.nodes if x.operator == "com.microsoft.MultiHeadAttention")
    return {name for node in nodes for name in node.inputs[_PAST_SEQUENCE_LENGTH:][:1]}


def _continued(body: Body) -> Iterator[tuple[str, int]]:
    results = set(body.outputs)
    for node in reversed(body.nodes):
        if node.operator == "Identity" and node.outputs[0] in results:
            results.add(node.inputs[0])
        if node.operator == "Concat" and node.outputs[0] in results and len(node.inputs) == 2:
            yield node.inputs[0], node.attributes.get("axis", 1)
        for past, present in _ATTENTION_CACHES.get(node.operator, {}).items():
            if past < len(node.inputs) and results.intersection(
                node.outputs[present : present + 1]
            ):
                yield node.inputs[past], _SEQUENCE_AXIS
        for inner in bodies_of(node) if node.operator == "If" else ():
            yield from _continued(inner)
