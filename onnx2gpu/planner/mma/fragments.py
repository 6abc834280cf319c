"""Subgroups multiply cooperative matrices, whose elements each thread loads from memory."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Self

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import DType, is_computed_in_float32
from onnx2gpu.graph.sizes import Size, hint
from onnx2gpu.planner.mma.engine import Engine, Slicing, Tile, TileShapes
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu_runtime.capabilities import Capabilities, FragmentLayout, MatrixUnit

MATRIX_LANES = 8
MIN_PRODUCTS_IN_LIMBS = 1 << 24
"""Smaller float32 products take no longer on FMAs, which are more exact."""
TYPICAL_OPEN_SIZE = 4096

_FRAGMENTS = list(itertools.product((1, 2, 3, 4), (1, 2, 4)))
_MOST_HELD_FRAGMENTS = 21
"""Of both operands in a step. More would not fit in registers."""
_LEAST_TO_WAIT, _MOST_TO_PREFETCH = 4, 12
"""Fragments of results. With fewer, a warp has too little work to hide its loads behind, and with
more, too few registers to hold them in."""
_SKEWS = 2, 4
"""For halves. Limbs give a warp enough work to wait behind."""
_MODEST_VECTORS = 5
"""Of shared memory for each thread. More would crowd out the cache."""


@dataclass(frozen=True)
class Share:
    """What a thread loads of one operand's fragment, as (row, vector along K)."""

    thread_bits: tuple[tuple[int, int], ...]
    """What each bit of the thread's number in its subgroup adds to all of `vectors`."""
    vectors: tuple[tuple[int, int], ...]
    elements: tuple[tuple[int, int], ...]
    """For each element of a fragment, which of `vectors` has it and, in the first, which lane."""

    @property
    def rows_apart(self) -> int:
        """If its vectors are the same of evenly spaced rows, their distance, and else 0."""
        apart = self.vectors[1][0] if len(self.vectors) > 1 else 0
        return apart * (self.vectors == tuple((i * apart, 0) for i in range(len(self.vectors))))


@dataclass(frozen=True)
class Fragments(Engine):
    name = "fragments"
    stages_operands = False
    shapes = TileShapes(
        (_FRAGMENTS, (1, 2, 3, 4), (1, 2, 4, 8), (1, 2, 4), (1, 2, 3, 4, 6, 8, 16)), 64, 512
    )
    software_shapes = TileShapes(([(1, 1)], (1,), (1, 2, 4), (1, 2, 4), (1, 2)), 1, 128)

    slice_fragments: int = 1
    shares: tuple[Share, ...] = ()
    """Of A and of B."""
    places: tuple[int, ...] = ()
    """What each bit of a position in a slice adds to its place along the slice's fragments."""
    sums_lie_as_a: bool = False
    """Whether a thread holds the same elements of a sum as of A, and so knows where they are."""
    interleaves: bool = False
    """Whether weights lie in the order of a thread's registers (see `SlicedLayout`)."""

    @property
    def copies(self) -> int:
        return len(self.shares[0].vectors) * self.lanes * self.warp // (self.rows * self.depth)

    @property
    def weight_layout(self) -> SlicedLayout | None:
        plain, share = SlicedLayout(depth=self.depth, limbs=self.limbs), self.shares[0]
        if not self.interleaves:
            return plain
        return replace(plain, interleaved=len(share.vectors), apart=share.rows_apart)

    def with_plain_weights(self) -> Self:
        return replace(self, interleaves=False)

    def slicing(self, tile: Tile, steps: Size) -> Slicing:
        return Slicing(steps * tile.warps[2], tile.fragments[2], self.depth)

    def variants(self, tile: Tile, passes: Sequence[int], limit: int) -> Iterable[Tile]:
        down, across, deep = tile.fragments
        if deep * (down + across) > _MOST_HELD_FRAGMENTS:
            return []
        prefetching = [1] * (down * across <= _MOST_TO_PREFETCH)
        waiting = [0] * (deep % 2 and down * across >= _LEAST_TO_WAIT)
        modest = min(_MODEST_VECTORS * tile.threads, limit)
        fewest = next((n for n in passes if tile.having(0, n).shared_vectors <= modest), down)
        options = [tile.having(buffers, fewest) for buffers in prefetching + waiting]
        skews = (
            skew for skew in _SKEWS if waiting and self.limbs == 1 and skew <= max(tile.warps[:2])
        )
        options += [replace(options[-1], skew=skew) for skew in skews]
        return [option for option in options if option.shared_vectors <= limit]


def offer(product: MatMul, in_half: bool, capabilities: Capabilities) -> Fragments | None:
    found = engine_on(capabilities, product.dtype, in_half)
    return found if found and (in_half or count(product) >= MIN_PRODUCTS_IN_LIMBS) else None


def engine_on(capabilities: Capabilities, dtype: DType, in_half: bool) -> Fragments | None:
    matrix, subgroup = capabilities.matrix, capabilities.subgroup_size
    if not (matrix and matrix.layouts and subgroup and suits_matrices(dtype, capabilities)):
        return None
    return _engine(matrix, subgroup, in_half) if in_half or matrix.bfloat16 else None


def suits_matrices(dtype: DType, capabilities: Capabilities) -> bool:
    return capabilities.float16 and is_computed_in_float32(dtype)


def count(product: MatMul) -> int:
    sizes = (*product.shape, product.inputs[0].shape[-1])
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) < len(sizes) and any(x.is_fixed for x in product.inputs):
        # Every plan must decide alike, or a session would hold its weights in both layouts.
        return math.prod(fixed) * TYPICAL_OPEN_SIZE
    return math.prod(map(hint, sizes))


@cache
def _engine(unit: MatrixUnit, subgroup: int, half: bool) -> Fragments:
    """Deal out K so that what a thread holds of a few fragments is contiguous in memory.

    A product may take K in any order, so long as both operands agree. The bits of k that run
    through a thread's own elements in both become the lane, together with the fragment's number.
    The other bits become the vector.
    """
    a, b, *sums = unit.layouts
    own = (reduce(operator.or_, (k for _, k in layout.elements)) for layout in (a, b))
    shared = reduce(operator.and_, own)
    k_bits = [1 << i for i in range(unit.depth.bit_length() - 1)]
    lane_bits = [bit for bit in k_bits if bit & shared][: MATRIX_LANES.bit_length() - 1]
    vector_bits = [bit for bit in k_bits if bit not in lane_bits]

    def share(layout: FragmentLayout) -> Share:
        places = [(row, _gathered(k, vector_bits)) for row, k in layout.elements]
        vectors = tuple(dict.fromkeys(places))
        lanes = (_gathered(k, lane_bits) for _, k in layout.elements)
        return Share(
            tuple((row, _gathered(k, vector_bits)) for row, k in layout.thread_bits),
            vectors,
            tuple(zip(map(vectors.index, places), lanes, strict=True)),
        )

    fragments = MATRIX_LANES >> len(lane_bits)
    fragment_bits = [unit.depth << i for i in range(fragments.bit_length() - 1)]
    return Fragments(
        unit.rows,
        unit.columns,
        unit.depth * fragments,
        subgroup,
        MATRIX_LANES,
        matrix_type="float16_t" if half else "bfloat16_t",
        limbs=1 if half else 2,
        slice_fragments=fragments,
        shares=(share(a), share(b)),
        places=(*lane_bits, *fragment_bits, *vector_bits),
        sums_lie_as_a=sums == [a],
        interleaves=share(a).rows_apart > 0,
    )


def _gathered(number: int, bits: list[int]) -> int:
    return sum(1 << position for position, bit in enumerate(bits) if number & bit)
