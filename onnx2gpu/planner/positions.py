"""Mapping a shader's threads and lanes to positions in tensors."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import Position, Reshape, View, unflatten_position
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import (
    Call,
    Expr,
    Shape,
    Size,
    Variable,
    ceil_div,
    hint,
    never_negative,
    product,
    round_up,
    same,
    terms_of,
    variables_of,
)
from onnx2gpu.graph.tensor import Tensor

Mask: TypeAlias = tuple[Size, ...]
"""Holds where none of its expressions is negative."""
Chain: TypeAlias = tuple[View, ...]

LANE = "lane"


def variable(name: str, limit: Size) -> Size:
    return _fixed_variable(name, limit) if isinstance(limit, int) else Variable(name, limit).expr


@lru_cache(4096)
def _fixed_variable(name: str, limit: int) -> Size:
    """Shared, so that what was worked out for one layer serves the next like it."""
    return 0 if limit == 1 else Variable(name, limit).expr


def varies(size: Size) -> bool:
    """Whether it differs between the lanes of a vector."""
    return any(v.name == LANE or (v.source and v.source.varies) for v in variables_of(size))


def conditions(*sizes: Size) -> Mask:
    """A mask of those expressions that might be negative."""
    return tuple(_without_lane(size) for size in sizes if not never_negative(size))


def below(position: Size, limit: Size) -> Mask:
    return conditions(limit - 1 - position)


def _without_lane(size: Size) -> Size:
    """A condition often holds for whole vectors, and then their loads need only one test."""
    for lane in variables_of(size):
        if lane.name == LANE and not varies(whole := size // (hint(lane.bounds[1] or 0) + 1)):
            return whole
    return size


def start_of_vector(size: Size, lane: Size) -> Size | None:
    """If `size` counts up by one from lane to lane, its value in the first."""
    return size - lane if isinstance(lane, Expr) and not varies(size - lane) else None


def steps_by_one(address: Size, coordinate: Size) -> bool:
    """Whether the address mostly grows by one with the coordinate, as x and x % n do."""
    for monomial, coefficient in terms_of(address).items():
        match monomial, coefficient:
            case (Call(function=operator.mod, arguments=(inner, _)),), 1:
                if steps_by_one(inner, coordinate):
                    return True
            case (atom,), 1 if same(atom.expr, coordinate):
                return True
    return False


@dataclass(frozen=True)
class Sweep:
    """Counts through some axes of a tensor, the last of them in vectors if there are lanes."""

    count: Size
    coordinates: dict[int, Size]
    mask: Mask
    """Excludes the lanes that hang over the end."""


def sweep(name: str, shape: Shape, axes: Sequence[int], lane: Size, lanes: int, pad: int) -> Sweep:
    """With `pad` equal to `lanes`, a vector stays within one row; with 1, rows run together."""
    lengths = [shape[axis] for axis in axes]
    if not lengths:
        return Sweep(1, {}, below(lane, 1))
    padded = [*lengths[:-1], round_up(lengths[-1], pad)]
    count = ceil_div(product(padded), lanes)
    offset = variable(name, count) * lanes + lane
    position = unflatten_position(offset, padded)
    mask = below(offset, product(padded))
    if not same(padded[-1], lengths[-1]):
        mask += below(position[-1], lengths[-1])
    return Sweep(count, dict(zip(axes, position, strict=True)), mask)


def woven(name: str, shape: Shape, axis: int, lane: Size, lanes: int, threads: int) -> Sweep:
    """Along one axis, so that neighbouring `threads` have neighbouring elements in each lane."""
    count = ceil_div(shape[axis], threads * lanes) * threads
    number = variable(name, count)
    offset = (number // threads * lanes + lane) * threads + number % threads
    return Sweep(count, {axis: offset}, below(offset, shape[axis]))


def position_of(*sweeps: Sweep) -> Position:
    coordinates = {axis: c for part in sweeps for axis, c in part.coordinates.items()}
    return tuple(coordinates[axis] for axis in sorted(coordinates))


def broadcast_source(position: Position, shape: Shape, source: Shape) -> Position:
    """Where a position of `shape` lies in a `source` shape that was broadcast to it.

    An open length can be 1 too: broadcasting has guarded that wherever the lengths differ.
    """
    skipped = len(shape) - len(source)
    axes = zip(position[skipped:], shape[skipped:], source, strict=True)
    return tuple(0 if same(n, 1) or hint(n) != hint(whole) else c for c, whole, n in axes)


def probe(shape: Shape, axis: int, lanes: int) -> tuple[Position, Size]:
    """Any position of a shape, in vectors along an axis; and the lane."""
    lane = variable(LANE, lanes)
    position = [variable(f"axis{i}", length) for i, length in enumerate(shape)]
    position[axis] = variable("vector", ceil_div(shape[axis], lanes)) * lanes + lane
    return tuple(position), lane


def follow(chain: Chain, position: Position) -> tuple[list[Position], Mask]:
    """Carry a position through views: where it is before and after each, and if it survives."""
    positions, mask = [position], list[Size]()
    for view in chain:
        assert view.place
        positions.append(view.place(positions[-1]))
        if not isinstance(view, Reshape) and not same(view.size, view.inputs[0].size):
            for c, length, old in zip(positions[-1], view.shape, view.inputs[0].shape, strict=True):
                mask += () if same(length, old) else conditions(c, length - 1 - c)
    return positions, tuple(mask)


def vector_axis(position: Position, lane: Size) -> int | None:
    """The axis along which lanes run, if there is just one."""
    moving = [axis for axis, coordinate in enumerate(position) if varies(coordinate)]
    if len(moving) == 1 and start_of_vector(position[moving[0]], lane) is not None:
        return moving[0]
    return None


def keeps_vectors(anchor: Tensor, chain: Chain) -> bool:
    """Whether an anchor can still store whole vectors after these views."""
    if isinstance(anchor, Reduce):
        return False  # not known until its input has a layout
    position, lane = probe(anchor.shape, 1 if isinstance(anchor, Window) else -1, 8)
    return vector_axis(follow(chain, position)[0][-1], lane) is not None
