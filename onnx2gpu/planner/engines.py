"""What multiplies the fragments of a tile: a subgroup with cooperative matrices, or a thread."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, reduce

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.sizes import hint
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.capabilities import FragmentLayout, MatrixUnit

MATRIX_LANES = 8
MIN_PRODUCTS_IN_PARTS = 1 << 24
"""Smaller float32 products take no longer on FMAs, which are more exact."""
MIN_PRODUCTS_IN_ATTENTION = 1 << 18
"""There, matrices also save two dispatches."""
TYPICAL_OPEN_SIZE = 4096


@dataclass(frozen=True)
class Share:
    """What a thread loads of one operand's fragment, as (row, vector along K)."""

    thread_bits: tuple[tuple[int, int], ...]
    """What each bit of the thread's number in its subgroup adds to all of `vectors`."""
    vectors: tuple[tuple[int, int], ...]
    elements: tuple[tuple[int, int], ...]
    """For each element of a fragment, which of `vectors` has it and, in the first, which lane."""


@dataclass(frozen=True)
class Engine:
    rows: int
    columns: int
    depth: int
    """Of a slice, which is as many fragments as make whole vectors for each thread."""
    team: int
    """Its threads."""
    lanes: int
    matrix_type: str | None = None
    """In GLSL."""
    parts: int = 1
    """Float32 goes on matrices as two bfloat16 parts, the value and its rounding error."""
    slice_fragments: int = 1
    shares: tuple[Share, ...] = ()


FMA = Engine(rows=1, columns=4, depth=4, team=1, lanes=4)


def engine_for(
    product: MatMul, options: Options, nodes: Iterable[str], in_attention: bool = False
) -> Engine:
    matrix, subgroup = options.capabilities.matrix, options.capabilities.subgroup_size
    if not (matrix and subgroup and is_float(product.dtype)):
        return FMA
    if options.in_half(product.dtype, nodes):
        return matrix_engine(matrix, subgroup, half=True)
    least = MIN_PRODUCTS_IN_ATTENTION if in_attention else MIN_PRODUCTS_IN_PARTS
    in_parts = matrix.bfloat16 and _count(product) >= least
    return matrix_engine(matrix, subgroup, half=False) if in_parts else FMA


def _count(product: MatMul) -> int:
    sizes = (*product.shape, product.inputs[0].shape[-1])
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) < len(sizes) and any(x.is_fixed for x in product.inputs):
        # Every plan must decide alike, or a session would hold its weights in both layouts.
        return math.prod(fixed) * TYPICAL_OPEN_SIZE
    return math.prod(map(hint, sizes))


@cache
def matrix_engine(unit: MatrixUnit, subgroup: int, half: bool) -> Engine:
    """Deal out K so that what a thread holds of a few fragments is contiguous in memory.

    A product may take K in any order, so long as both operands agree. The bits of k that run
    through a thread's own elements in both become the lane, together with the fragment's number.
    The other bits become the vector.
    """
    own = (reduce(operator.or_, (k for _, k in layout.elements)) for layout in unit.layouts)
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
    return Engine(
        unit.rows,
        unit.columns,
        unit.depth * fragments,
        subgroup,
        MATRIX_LANES,
        matrix_type="float16_t" if half else "bfloat16_t",
        parts=1 if half else 2,
        slice_fragments=fragments,
        shares=tuple(map(share, unit.layouts)),
    )


def _gathered(number: int, bits: list[int]) -> int:
    return sum(1 << position for position, bit in enumerate(bits) if number & bit)
