"""Runs the first part of a graph on slices of a batch, so that it need not wait for all of it.

A tensor is *itemised* along an axis if that is cut into one equal run for each item of the batch,
and each run derives from its own item alone. That is proved node by node, and never assumed.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from onnx2gpu.graph.codes import CodeProduct
from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import Concat, Joined, Lookup, Pad, View, concat, narrow, replaced
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.sizes import Size, Variable, hint, require, same, variables_of
from onnx2gpu.graph.tensor import Elementwise, Input, Tensor, ancestry

Axes: TypeAlias = Mapping[Tensor, int]
"""Itemised tensors with their axes."""


class Slice(Input):
    """Some items of an input, which the host hands over by themselves."""

    def __init__(self, whole: Input, start: Size, length: Size) -> None:
        super().__init__(replaced(whole.shape, 0, length), whole.dtype)
        self.whole, self.start = whole, start


def itemised(outputs: Sequence[Tensor], batch: Input) -> dict[Tensor, int]:
    """What derives from `batch`, in the graph's order, up to the first node that may mix items."""
    axes: dict[Tensor, int] = {batch: 0}
    for node in ancestry(outputs):
        if not axes.keys().isdisjoint(node.inputs):
            if (axis := _axis(node, axes, batch.shape[0])) is None:
                break
            axes[node] = axis
    return axes


def waists(outputs: Sequence[Tensor], axes: Axes) -> Iterator[Tensor]:
    """The itemised tensors that alone carry all earlier ones to the rest of the graph."""
    uses = Counter([*outputs, *(x for node in ancestry(outputs) for x in node.inputs)])
    pending = 0
    for node in axes:
        pending += uses[node] - sum(x in axes for x in node.inputs)
        if pending == uses[node]:
            yield node


def in_slices(outputs: Sequence[Tensor], batch: Input, waist: Tensor, count: int) -> list[Tensor]:
    """The same outputs, with everything up to a waist done for one slice after another."""
    require(batch.shape[0] >= count)
    return rewrite(outputs, partial(_joined, batch, count), only={waist})


def _joined(batch: Input, count: int, waist: Tensor) -> Tensor:
    axes, items = itemised([waist], batch), batch.shape[0]
    parts: list[Tensor] = []
    start: Size = 0
    for number in range(count):
        length = (items + number) // count
        require(length >= 1)
        parts.append(_twins(axes, Slice(batch, start, length))[waist])
        start += length
    axis, half = axes[waist], count // 2
    return Joined([concat(parts[:half], axis), concat(parts[half:], axis)], axis, waist.shape)


def _twins(axes: Axes, piece: Slice) -> dict[Tensor, Tensor]:
    """A view maps every item as it does the first, so its twin keeps its functions."""
    twins: dict[Tensor, Tensor] = {piece.whole: piece}
    for node, axis in axes.items():
        if node.inputs:
            run = node.shape[axis] // piece.whole.shape[0]
            start, length = piece.start * run, piece.shape[0] * run
            inputs = [twins.get(x, x) for x in node.inputs]
            for place, x in enumerate(
                node.inputs if isinstance(node, Elementwise | Concat) else ()
            ):
                if x not in axes and not _is_broadcast(x, node, axis):
                    inputs[place] = narrow(x, axis - node.rank, start, length)
            twins[node] = node.resized(replaced(node.shape, axis, length), inputs)
    return twins


def _axis(node: Tensor, axes: Axes, items: Size) -> int | None:
    """The axis along which a node is itemised, if it is sure to be."""
    first, *rest = node.inputs
    if isinstance(node, Elementwise | Concat | MatMul):
        return _common_axis(node, axes)
    if isinstance(node, CodeProduct):
        # Its spelling has been proved. The codes follow it, unless a parameter varies by item.
        _, codes, zero, weights, *parameters = node.inputs
        if first not in axes or codes not in axes or weights in axes:
            return None
        others = zero, *parameters
        return axes[first] if all(_is_broadcast(x, node, axes[first]) for x in others) else None
    if first not in axes or not axes.keys().isdisjoint(rest):
        return None
    axis = axes[first]
    match node:
        case View():
            fitting = (a for a in range(node.rank) if _maps_items(node, a, axis, items))
            return next(fitting, None)
        case Packed():
            return axis
        case Pad() if same(node.before[axis], 0) and same(node.shape[axis], first.shape[axis]):
            return axis
        case Reduce() if axis not in node.axes:
            return axis
        case Window() if axis == 0:
            return axis
        case Lookup() if isinstance(own := node.coordinates[axis], int):
            followers = [c for c in node.coordinates if isinstance(c, int) and c == own]
            is_whole = len(followers) == 1 and same(node.shape[own], first.shape[axis])
            return own if is_whole and all(_is_broadcast(x, node, own) for x in rest) else None
    return None


def _common_axis(node: Tensor, axes: Axes) -> int | None:
    """For nodes whose inputs line up with their own last axes."""
    axis, *others = {axes[x] + node.rank - x.rank for x in node.inputs if x in axes}
    if others or (isinstance(node, Concat) and axis == node.axis):
        return None
    inputs = node.inputs
    if isinstance(node, MatMul) and axis >= node.rank - 2:
        return axis if axis == node.rank - 2 and inputs[1] not in axes else None
    for x in (x for x in inputs if not _is_broadcast(x, node, axis)):
        length, own = x.shape[axis - node.rank], node.shape[axis]
        # Others are cut to fit, but for the operands of a product, which are packed as they are.
        can_cut = hint(length) == hint(own) and not isinstance(node, MatMul)
        if not (same(length, own) if x in axes else can_cut):
            return None
    return axis


def _is_broadcast(x: Tensor, node: Tensor, axis: int) -> bool:
    return node.rank - axis > x.rank or same(x.shape[axis - node.rank], 1)


def _maps_items(view: View, axis: int, source_axis: int, items: Size) -> bool:
    """Whether a step of one item along an axis is such a step in the input, and nothing else.

    A view stays inside its input for the first item and the last, so each reads its own run.
    """
    if not same(view.shape[axis] % items, 0):
        return False
    item, run = Variable("item", items), view.shape[axis] // items
    lengths = enumerate(replaced(view.shape, axis, run))
    within = [0 if same(n, 1) else Variable(f"axis{i}", n).expr for i, n in lengths]
    source = view.locate(replaced(within, axis, item.expr * run + within[axis]))
    step = view.inputs[0].shape[source_axis] // items
    rest = replaced(source, source_axis, source[source_axis] - item.expr * step)
    return not any(item in variables_of(coordinate) for coordinate in rest)
