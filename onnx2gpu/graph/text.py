"""A graph as text, one node on each line."""

from collections.abc import Iterator, Mapping, Sequence

from onnx2gpu.graph.sizes import Shape
from onnx2gpu.graph.tensor import Constant, Elementwise, Tensor, ancestry

_SHOWN = "combiner", "axes", "axis", "before"
"""The attributes that are short enough to print."""


def names_of(outputs: Sequence[Tensor]) -> dict[Tensor, str]:
    return {x: f"%{number}" for number, x in enumerate(ancestry(outputs))}


def graph_lines(outputs: Sequence[Tensor]) -> Iterator[str]:
    names = names_of(outputs)
    for x in names:
        origin = f"  # {x.origin!r}" if x.origin else ""
        yield f"{node_text(x, names)}: {x.dtype}{shape_text(x.shape)}{origin}"
    yield f"return {', '.join(names[x] for x in outputs)}"


def node_text(x: Tensor, names: Mapping[Tensor, str]) -> str:
    kind = x.function if isinstance(x, Elementwise) else type(x).__name__
    arguments = [names[y] for y in x.inputs]
    arguments += [f"{name}={getattr(x, name)}" for name in _SHOWN if hasattr(x, name)]
    if isinstance(x, Constant) and x.size == 1:
        arguments.append(str(x.load().item()))
    return f"{names[x]} = {kind}({', '.join(arguments)})"


def shape_text(shape: Shape) -> str:
    """An open length is today's value, with a tilde."""
    return f"[{', '.join(str(n) if isinstance(n, int) else f'~{n}' for n in shape)}]"
