"""Moves a normalisation that lies between products into the weights and epilogues of the later.

With W' = W * gain, `((x - mean) * scale * gain + shift) @ W` is
`(x @ W' - mean * sum(W')) * scale + shift @ W`. The sums are of the weights as half precision
rounds them, so that the mean cancels exactly.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import Position, Reshape, View, reindex, reshape
from onnx2gpu.graph.rewrites.norms import (
    Norm,
    Users,
    is_float_cast,
    is_function,
    is_widening,
    number_of,
)
from onnx2gpu.graph.rewrites.rewriter import Rule
from onnx2gpu.graph.sizes import Variable, same, same_shape, variables_of
from onnx2gpu.graph.tensor import Constant, Elementwise, Tensor, cast, fold

MayFold = Callable[[MatMul, Sequence[Tensor]], bool]
"""Whether a product should read the input of a normalisation, given with some of its nodes."""
Statistics = Callable[[], tuple[Tensor | None, Tensor, Tensor]]
"""Once a normalisation is rewritten: its means if it subtracts them, its scales and its input."""


class Reader(NamedTuple):
    """A product that reads `views(normal * gain + shift)`, with what takes its place."""

    product: MatMul
    views: tuple[View, ...]
    weights: Tensor
    sums: Tensor
    offsets: Tensor | None
    biased: Tensor | None
    """The node that adds its bias, which can add the offsets too."""


class _Path(NamedTuple):
    views: tuple[View, ...] = ()
    gain: Tensor | None = None
    shift: Tensor | None = None


def readers_of(
    norm: Norm, users: Users, outputs: Collection[Tensor], may_fold: MayFold
) -> list[Reader]:
    """The products that read a normalisation's result, or none if that must be stored anyway."""
    x, normal = norm.x, _normal(norm, users)
    while is_widening(x) and x not in outputs:
        x = x.inputs[0]
    if normal is None or norm.squares.axes != (x.rank - 1,) or not isinstance(x.shape[-1], int):
        return []
    if x in outputs or not _ends_a_product(x, users):
        return []
    products: list[tuple[MatMul, _Path]] = []
    pending = [(normal, _Path())]
    while pending:
        node, path = pending.pop()
        if node in outputs:
            return []
        for user in users[node]:
            if (longer := _extended(path, node, user)) is not None:
                pending.append((user, longer))
            elif isinstance(user, MatMul) and _is_dense(user, node):
                products.append((user, path))
            elif not (is_function(user, "add") and _ends_a_product(user, users)):
                return []  # A residual is computed again in the epilogue that adds it.
    if not all(may_fold(product, (x, norm.squares, normal)) for product, _ in products):
        return []
    readers = [_reader(*pair, users, outputs) for pair in products]
    return [] if None in readers else list(filter(None, readers))


def folding_rules(readers: Sequence[Reader], statistics: Statistics) -> dict[Tensor, Rule]:
    rules: dict[Tensor, Rule] = {}
    for reader in readers:
        rules[reader.product] = partial(_folded, reader, statistics)
        if reader.biased is not None and reader.offsets is not None:
            rules[reader.biased] = partial(_with_offsets, reader.offsets)
    return rules


def _normal(norm: Norm, users: Users) -> Tensor | None:
    """The deviations over their root, if nothing else is divided by that."""
    match norm.divisions:
        case [node] if node.inputs[0] is norm.deviations:
            return node
        case [scale] if number_of(scale.inputs[0]) == 1 and len(users[scale]) == 1:
            (node,) = users[scale]
            is_normal = is_function(node, "mul") and norm.deviations in node.inputs
            return node if is_normal and node.rank == norm.x.rank else None
    return None


def _ends_a_product(x: Tensor, users: Users) -> bool:
    """Whether every use of some product leads to it, so that it can be in the epilogue."""
    inside: set[Tensor] = set()
    pending = {x}
    while pending:
        pending.remove(node := max(pending, key=lambda y: y.serial))
        if same(node.size, x.size) and (node is x or inside.issuperset(users[node])):
            if isinstance(node, MatMul) and not same(node.shape[-2], 1):
                return True
            if isinstance(node, Elementwise) or (isinstance(node, View) and node.place):
                inside.add(node)
                pending.update(node.inputs)
    return False


def _extended(path: _Path, node: Tensor, user: Tensor) -> _Path | None:
    if is_float_cast(user) or (isinstance(user, Packed) and user.axis == user.rank - 1):
        return path
    if isinstance(user, View):
        return path._replace(views=(*path.views, user)) if _keeps_rows(user) else None
    other = _vector_beside(node, user)
    if other is None or not is_function(user, "mul", "add"):
        return None
    if is_function(user, "add"):
        return path._replace(shift=other if path.shift is None else path.shift + other)
    shift = None if path.shift is None else path.shift * other
    return path._replace(gain=other if path.gain is None else path.gain * other, shift=shift)


def _vector_beside(node: Tensor, user: Tensor) -> Tensor | None:
    """The other operand, if it is a constant that is the same for all rows."""
    other = user.inputs[user.inputs[0] is node] if len(user.inputs) == 2 else None
    if not (isinstance(other, Constant) and same_shape(user.shape, node.shape)):
        return None
    is_vector = all(same(length, 1) for length in other.shape[:-1])
    return cast(reshape(other, [-1]), FLOAT32) if is_vector else None


def _keeps_rows(view: View) -> bool:
    if not (view.rank and same(view.shape[-1], view.inputs[0].shape[-1])):
        return False
    position = [Variable(f"axis{i}", n).expr for i, n in enumerate(view.shape)]
    *row, column = view.locate(tuple(position))
    is_apart = not any(variables_of(c) & variables_of(column) for c in row)
    return same(column, position[-1]) and is_apart


def _is_dense(user: MatMul, node: Tensor) -> bool:
    """Whether it multiplies several rows of `node` by a constant matrix."""
    if user.rank != 2 or user.inputs[0] is not node:
        return False
    packed = user.inputs[1]
    is_constant = isinstance(packed, Packed) and isinstance(packed.inputs[0], Constant)
    return is_constant and isinstance(node, Packed) and not same(user.shape[0], 1)


def _reader(
    product: MatMul, path: _Path, users: Users, outputs: Collection[Tensor]
) -> Reader | None:
    """None if the new constants cannot be folded."""
    (old,) = product.inputs[1].inputs
    weights: Tensor | None = old
    offsets = None
    if path.gain is not None:
        weights = fold("scale columns", (), [old, path.gain], old.shape, FLOAT32, growth=2)
    if path.shift is not None:
        offsets = fold("weigh columns", (), [old, path.shift], old.shape[:1], FLOAT32)
    if weights is None or (offsets is None and path.shift is not None):
        return None
    sums = fold("sum rows in half", (), [weights], old.shape[:1], FLOAT32)
    if sums is None:
        return None
    return Reader(product, path.views, weights, sums, offsets, _biased(product, users, outputs))


def _biased(product: MatMul, users: Users, outputs: Collection[Tensor]) -> Tensor | None:
    node: Tensor = product
    while len(users[node]) == 1 and node not in outputs:
        (user,) = users[node]
        if not (isinstance(user, Reshape) and _keeps_rows(user)):
            is_bias = is_function(user, "add") and _vector_beside(node, user) is not None
            return user if is_bias else None
        node = user
    return None


def _folded(reader: Reader, statistics: Statistics, product: Tensor) -> Tensor:
    (means, scales, x), (a, b) = statistics(), product.inputs
    assert isinstance(a, Packed) and isinstance(b, Packed)
    while is_widening(x):
        x = x.inputs[0]
    x = cast(x, product.dtype)
    for view in reader.views:
        x = view.of(x)

    def by_row(plane: Tensor) -> Tensor:
        def locate(position: Position) -> Position:
            for view in reversed(reader.views):
                position = view.locate(position)
            return position

        return reindex(plane, (x.shape[0], 1), locate)

    raw = MatMul(Packed(x, -1, a.rereads), Packed(reader.weights, -1, b.rereads))
    result = cast(raw, FLOAT32)
    if means is not None:
        result = result - by_row(means) * reader.sums
    result = result * by_row(scales)
    if reader.offsets is not None and reader.biased is None:
        result = result + reader.offsets
    return cast(result, product.dtype)


def _with_offsets(offsets: Tensor, biased: Tensor) -> Tensor:
    result, bias = (cast(x, FLOAT32) for x in sorted(biased.inputs, key=lambda x: x.is_fixed))
    return cast(result + (bias + offsets), biased.dtype)
