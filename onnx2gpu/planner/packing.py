"""How a tensor lies in memory."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnx2gpu.graph.convolution import CHANNEL_BLOCK
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import FLOAT16, UINT16, DType
from onnx2gpu.graph.half import survives_half
from onnx2gpu.graph.movement import Position, flatten_position, replaced
from onnx2gpu.graph.sizes import (
    Call,
    Expr,
    Shape,
    Size,
    ceil_div,
    hint,
    product,
    round_up,
    terms_of,
)
from onnx2gpu.graph.tensor import Constant
from onnx2gpu_runtime.plan import GRANULE, Array, Plan, Role, Weight

VECTOR_BYTES = 16
"""The widest load that GPUs have."""
_BAND_ELEMENTS = 1 << 17
"""Weights are converted this many at a time, which keeps the temporaries small."""


@dataclass(frozen=True)
class Layout:
    """Row-major, but with one axis moved innermost and padded to whole vectors.

    Padding lanes hold anything, so loads mask them.
    """

    axis: int = -1
    lanes: int = 1
    block: int | None = None
    """If set, the axis is cut into blocks this long, and the block's number is outermost."""

    def order(self, rank: int) -> list[int]:
        return sorted(range(rank), key=lambda axis: axis == self.axis % rank)

    def padded(self, shape: Shape) -> Shape:
        return replaced(shape, self.axis, round_up(shape[self.axis], self.lanes)) if shape else ()


PLAIN = Layout()


def lanes_for(dtype: DType) -> int:
    return 8 if dtype.itemsize < 4 else 4


def vector_layout(shape: Shape, axis: int, lanes: int) -> Layout:
    """Pad the axis unless that would at least double it."""
    return Layout(axis, lanes if hint(shape[axis]) > lanes // 2 else 1) if shape else PLAIN


def activation_layout(shape: Shape, axis: int, lanes: int, dtype: DType) -> Layout:
    """In blocks, the rows of a fragment fill whole cache lines, and not half of twice as many."""
    layout = vector_layout(shape, axis, lanes)
    length = layout.padded(shape)[axis] if shape else 0
    is_whole = isinstance(length, int) and length > CHANNEL_BLOCK and length % CHANNEL_BLOCK == 0
    return replace(layout, block=CHANNEL_BLOCK) if is_whole and dtype == FLOAT16 else layout


@dataclass(frozen=True, eq=False)
class Storage:
    """A buffer and what is in it."""

    role: Role
    dtype: DType
    shape: Shape
    layout: Layout = PLAIN
    weight: Weight | None = None

    @cached_property
    def padded_shape(self) -> Shape:
        return self.layout.padded(self.shape)

    @cached_property
    def nbytes(self) -> Size:
        return round_up(product(self.padded_shape) * self.dtype.itemsize, GRANULE) or GRANULE

    def chunk(self, lanes: int) -> int:
        """How many of a vector's elements one instruction moves."""
        return min(lanes, VECTOR_BYTES // self.dtype.itemsize)

    def address(self, position: Position) -> Size:
        """In elements."""
        order = self.layout.order(len(position))
        lengths = [self.padded_shape[axis] for axis in order]
        coordinates = [position[axis] for axis in order]
        if not (block := self.layout.block):
            return _recombined(flatten_position(coordinates, lengths))
        *outer, inner = coordinates
        row = _recombined(flatten_position(outer, lengths[:-1]))
        return (inner // block * product(lengths[:-1]) + row) * block + inner % block


def _recombined(address: Size) -> Size:
    """Turn (x // n) * n + x % n back into x."""
    for monomial, coefficient in terms_of(address).items():
        for atom in monomial:
            if isinstance(atom, Call) and atom.function is operator.mod and atom.variables:
                dividend, divisor = atom.arguments
                stride = Expr({monomial: coefficient}) // atom.expr
                shorter = address + (dividend - dividend // divisor * divisor - atom.expr) * stride
                if _divisions(shorter) < _divisions(address):
                    return _recombined(shorter)
    return address


def _divisions(size: Size) -> int:
    return sum(isinstance(a, Call) and bool(a.variables) for m in terms_of(size) for a in m)


class NeedsFloat32(Exception):
    """The weights of a node turned out not to fit in half precision."""

    def __init__(self, node: str) -> None:
        self.node = node


def nodes_with_unfit_weights(plan: Plan) -> frozenset[str]:
    """All that would raise `NeedsFloat32`, so that a model is not planned again for each."""
    nodes = set()
    for weight in filter(None, (buffer.weight for buffer in plan.buffers)):
        try:
            weight.pack()
        except NeedsFloat32 as error:
            nodes.add(error.node)
    return frozenset(nodes)


def weight_storage(x: Constant, dtype: DType, layout: Layout, node: str) -> Storage:
    shape = tuple(map(int, layout.padded(x.shape)))
    order = layout.order(x.rank)

    def pack() -> Array:
        array = _loaded_for(x, dtype, node)
        packed = np.zeros([shape[axis] for axis in order], dtype)
        packed[tuple(slice(array.shape[axis]) for axis in order)] = array.transpose(order)
        return packed

    return _weight(Storage(Role.WEIGHT, dtype, x.shape, layout), (x.key, order, shape), pack)


def sliced_weight_storage(x: Constant, depth: int, parts: int, node: str) -> Storage:
    """Store [..., N, K] as [..., slices, parts, N, depth], which fragments load contiguously.

    One part is a float16. Two are the bits of a bfloat16 and of its rounding error.
    """
    *batch, columns, length = map(int, x.shape)
    slices, dtype = ceil_div(length, depth), FLOAT16 if parts == 1 else UINT16

    def pack() -> Array:
        array = _loaded_for(x, dtype, node)
        packed = np.empty((*batch, slices, parts, columns, depth), dtype)
        step = ceil_div(_BAND_ELEMENTS * columns, array.size)
        for start in range(0, columns, step):
            band = array[..., start : start + step, :]
            if length % depth:
                band = np.pad(band, [*[(0, 0)] * (x.rank - 1), (0, -length % depth)])
            band = band.reshape(*batch, -1, slices, depth).swapaxes(-2, -3)
            for part, values in enumerate([band] if parts == 1 else _bfloat16_parts(band)):
                packed[..., part, start : start + step, :] = values
        return packed

    shape = (*batch, slices, parts, columns, depth)
    return _weight(Storage(Role.WEIGHT, dtype, shape), (x.key, shape), pack)


def _bfloat16_parts(array: Array) -> Iterator[Array]:
    half_step, upper_half = np.uint32(0x8000), np.uint32(0xFFFF0000)
    rest = array.astype(np.float32)
    rest[np.isnan(rest)] = np.nan  # whose bits, unlike some NaNs', survive rounding
    for _ in range(2):
        rounded = (rest.view(np.uint32) + half_step) & upper_half
        yield rounded >> 16
        with np.errstate(invalid="ignore"):
            rest -= rounded.view(np.float32)


def _loaded_for(x: Constant, dtype: DType, node: str) -> Array:
    array = x.load()
    if dtype == FLOAT16 and x.dtype != FLOAT16 and not survives_half(array):
        raise NeedsFloat32(node)
    return array


def _weight(storage: Storage, contents: object, pack: Callable[[], Array]) -> Storage:
    key = digest(contents, storage.dtype.name)
    return replace(storage, weight=Weight(key, int(storage.nbytes), pack))
