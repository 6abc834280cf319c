"""Finds the normalisations in a graph, however they were spelled."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx2gpu.graph.dtypes import FLOAT32, is_computed_in_float32
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import Size, product, same
from onnx2gpu.graph.tensor import Constant, Elementwise, Tensor

Users = Mapping[Tensor, Sequence[Tensor]]


class Norm(NamedTuple):
    """A sum of squares, of `x` or of its deviations from its mean, with the nodes around it."""

    x: Tensor
    centre: Tensor | None
    deviations: Tensor
    squares: Reduce
    epsilon: float
    divisions: Sequence[Tensor]
    """The nodes that divide by the root of the variance and that epsilon."""


def users_of(order: Sequence[Tensor]) -> Users:
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in order:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    return users


def find_norms(order: Sequence[Tensor], users: Users) -> Iterator[Norm]:
    for number, squares in enumerate(order):
        if not (isinstance(squares, Reduce) and (squared := _squared(squares)) is not None):
            continue
        x, centre = squared, None
        if is_function(squared, "sub") and _is_mean(squared.inputs[1], squared.inputs[0], squares):
            x, centre = squared.inputs
        roots = dict(_roots(squares, users))
        root = min(roots, key=roots.__getitem__, default=None)
        if root is not None:
            divisions = [y for y in users[root] if is_function(y, "div") and y.inputs[1] is root]
            yield Norm(x, centre, squared, squares, roots[root], divisions)
        elif centre is not None:
            epsilon, _ = epsilon_after(squares, order[number:])
            yield Norm(x, centre, squared, squares, epsilon, [])


def row_length(total: Reduce) -> Size:
    return product(total.inputs[0].shape[axis] for axis in total.axes)


def epsilon_after(squares: Reduce, nodes: Sequence[Tensor]) -> tuple[float, bool]:
    """The epsilon that some nodes give a sum of squares, and whether they then divide by it."""
    epsilon = 0.0
    powers: dict[Tensor, int] = {squares: 1}  # The power that turns a value back into a square.
    for node in nodes:
        sources = [x for x in node.inputs if x in powers]
        if not sources or not isinstance(node, Elementwise):
            continue
        if node.function == "pow" or (node.function == "div" and node.inputs[1] in powers):
            return epsilon, True
        powers[node] = 2 if node.function == "sqrt" else powers[sources[0]]
        for x in node.inputs if node.function in ("add", "max") else ():
            if (number := number_of(x)) is not None:
                epsilon += abs(number) ** powers[node]
    return epsilon, False


def is_function(x: Tensor, *functions: str) -> bool:
    return isinstance(x, Elementwise) and x.function in functions


def is_float_cast(x: Tensor) -> bool:
    """Between types that kernels compute alike."""
    return is_function(x, "cast", "round_cast") and all(
        is_computed_in_float32(y.dtype) for y in (x, *x.inputs)
    )


def is_widening(x: Tensor) -> bool:
    return is_float_cast(x) and x.dtype == FLOAT32


def number_of(x: Tensor) -> float | None:
    return float(x.load().item()) if isinstance(x, Constant) and same(x.size, 1) else None


def _squared(squares: Reduce) -> Tensor | None:
    (terms,) = squares.inputs
    is_square = is_function(terms, "mul") and terms.inputs[0] is terms.inputs[1]
    is_sum = (squares.combiner, squares.dtype) == ("add", FLOAT32)
    return terms.inputs[0] if is_square and is_sum else None


def _is_mean(centre: Tensor, x: Tensor, like: Reduce) -> bool:
    """Whether it is the mean of `x` over the rows of another sum."""
    total = centre.inputs[0] if centre.inputs else None
    return (
        isinstance(total, Reduce)
        and (total.combiner, total.axes, total.inputs[0]) == ("add", like.axes, x)
        and _is_average(centre, total)
    )


def _is_average(node: Tensor, total: Reduce) -> bool:
    if not (is_function(node, "div") and node.inputs[0] is total):
        return False
    # In a set, formulas are compared without leaving a guard.
    return node.inputs[1].form in {(total / row_length(total)).inputs[1].form}


def _roots(squares: Reduce, users: Users) -> Iterator[tuple[Tensor, float]]:
    """Each `sqrt(squares / n + epsilon)`, with its epsilon."""
    for variance in (x for x in users[squares] if _is_average(x, squares)):
        for padded in (x for x in users[variance] if is_function(x, "add")):
            epsilon = number_of(padded.inputs[padded.inputs[0] is variance])
            if epsilon is not None and epsilon >= 0 and padded.rank == squares.rank:
                yield from ((x, epsilon) for x in users[padded] if is_function(x, "sqrt"))
