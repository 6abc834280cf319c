"""How a tensor lies in memory."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property

from onnx2gpu.graph.convolution import CHANNEL_BLOCK, CODE_BLOCK, CODE_VECTOR
from onnx2gpu.graph.dtypes import FLOAT16, INT8, UINT16, DType, is_code
from onnx2gpu.graph.movement import Position, flatten_position, replaced
from onnx2gpu.graph.sizes import (
    Call,
    Expr,
    Shape,
    Size,
    ceil_div,
    hint,
    power_of_two_within,
    product,
    round_up,
    terms_of,
    with_room,
)
from onnx2gpu_runtime.plan import GRANULE, Role, Weight

VECTOR_BYTES = 16
"""The widest load that GPUs have."""
LEAST_CACHE_BYTES, MOST_FIRST_ENTRIES = 1 << 20, 1024
"""A cache starts with room for this much, since each time that it doubles it is copied."""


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

    def describe(self, rank: int) -> str:
        axis = self.axis % rank if rank else -1
        if axis == rank - 1:
            return "plain"
        name = "channels-last" if axis == 1 else f"axis {axis} last"
        return name if self.lanes == 1 else f"{name} x{self.lanes}"

    def size(self, shape: Shape) -> Size:
        """In elements, with the padding."""
        return product(self.padded(shape))

    def address(self, position: Position, shape: Shape) -> Size:
        """In elements."""
        order, padded = self.order(len(position)), self.padded(shape)
        lengths = [padded[axis] for axis in order]
        coordinates = [position[axis] for axis in order]
        if not (block := self.block):
            return _recombined(flatten_position(coordinates, lengths))
        *outer, inner = coordinates
        row = _recombined(flatten_position(outer, lengths[:-1]))
        return (inner // block * product(lengths[:-1]) + row) * block + inner % block


@dataclass(frozen=True, kw_only=True)
class SlicedLayout(Layout):
    """[..., N, K] as [..., slices, limbs, N, depth], which fragments load contiguously.

    One limb is a float16 or a code. Two are the bits of a bfloat16 and of its rounding error.

    A thread may hold several rows of a fragment, whose pairs of halves alternate in its registers.
    If they are interleaved like that in memory too, loads need not be followed by moves.
    """

    depth: int
    limbs: int
    of_codes: bool = False
    interleaved: int = 1
    """So many rows, `apart` from each other, deal out their pairs over the places of all."""
    apart: int = 1

    @property
    def dtype(self) -> DType:
        return INT8 if self.of_codes else FLOAT16 if self.limbs == 1 else UINT16

    def describe(self, rank: int) -> str:
        return f"slices of {self.depth}"

    def sliced(self, shape: Shape) -> Shape:
        *batch, columns, length = shape
        columns = round_up(columns, self.interleaved * self.apart)
        return *batch, ceil_div(length, self.depth), self.limbs, columns, self.depth

    def size(self, shape: Shape) -> Size:
        return product(self.sliced(shape))

    def address(self, position: Position, shape: Shape, limb: int = 0) -> Size:
        *batch, column, k = position
        if self.interleaved > 1:
            own, lanes = column // self.apart % self.interleaved, lanes_for(self.dtype)
            place = (k % lanes // 2 * self.interleaved + own) * 2 + k % 2
            column += (place // lanes - own) * self.apart
            k = k // lanes * lanes + place % lanes
        return self.slice_address((*batch, k // self.depth, limb, column, k % self.depth), shape)

    def slice_address(self, position: Position, shape: Shape) -> Size:
        return PLAIN.address(position, self.sliced(shape))


@dataclass(frozen=True, kw_only=True)
class GrowingLayout(Layout):
    """Row-major, with room for more entries along one axis."""

    growing_axis: int
    capacity: Size

    def padded(self, shape: Shape) -> Shape:
        return replaced(shape, self.growing_axis, self.capacity)

    def describe(self, rank: int) -> str:
        return f"growing along axis {self.growing_axis}"


def growing_layout(shape: Shape, axis: int, dtype: DType) -> GrowingLayout:
    entry_bytes = hint(product(replaced(shape, axis, 1))) * dtype.itemsize
    least = min(power_of_two_within(LEAST_CACHE_BYTES // entry_bytes), MOST_FIRST_ENTRIES)
    return GrowingLayout(growing_axis=axis, capacity=with_room(shape[axis], least))


PLAIN = Layout()


def lanes_for(dtype: DType) -> int:
    return 8 if dtype.itemsize < 4 else 4


def vector_layout(shape: Shape, axis: int, lanes: int) -> Layout:
    """Pad the axis unless that would at least double it."""
    return Layout(axis, lanes if hint(shape[axis]) > lanes // 2 else 1) if shape else PLAIN


def activation_layout(shape: Shape, axis: int, lanes: int, dtype: DType) -> Layout:
    """In blocks, the rows of a fragment fill whole cache lines, and not half of twice as many."""
    block = CODE_BLOCK if is_code(dtype) else CHANNEL_BLOCK
    if is_code(dtype) and lanes > 1 and shape and hint(shape[axis]) >= CODE_VECTOR // 2:
        layout = Layout(axis, CODE_VECTOR)
    else:
        layout = vector_layout(shape, axis, lanes)
    length = layout.padded(shape)[axis] if shape else 0
    is_whole = isinstance(length, int) and length > block and length % block == 0
    return (
        replace(layout, block=block)
        if is_whole and (dtype == FLOAT16 or is_code(dtype))
        else layout
    )


@dataclass(frozen=True, eq=False)
class Storage:
    """A buffer and what is in it."""

    role: Role
    dtype: DType
    shape: Shape
    layout: Layout = PLAIN
    weight: Weight | None = None

    @cached_property
    def nbytes(self) -> Size:
        return round_up(self.layout.size(self.shape) * self.dtype.itemsize, GRANULE) or GRANULE

    @property
    def form(self) -> tuple[object, ...]:
        """All that a shader depends on."""
        return self.role, self.dtype, self.shape, self.layout

    def chunk(self, lanes: int) -> int:
        """How many of a vector's elements one instruction moves."""
        return min(lanes, VECTOR_BYTES // self.dtype.itemsize)

    def address(self, position: Position) -> Size:
        """In elements."""
        return self.layout.address(position, self.shape)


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
