"""Subgroups multiply cooperative matrices, which they load from shared memory.

It takes matrices of any shape and needs no knowledge of their layout. Its barriers make it slow to
start, so where threads can load for themselves it is only for products that are wide and deep.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.sizes import Size, hint
from onnx2gpu.graph.tensor import Constant
from onnx2gpu.planner.mma import fragments
from onnx2gpu.planner.mma.engine import Engine, Slicing, Tile, TileShapes
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.targets import target_for
from onnx2gpu_runtime.capabilities import Capabilities

MIN_SIDE, MIN_DEPTH, MIN_GROUPS_PER_CORE = 128, 2048, 1.5
"""It pays where each core gets so many workgroups, each with a square tile and so much of K."""
SLICE_DEPTH = 32

_FRAGMENTS = list(itertools.product((1, 2, 4), (1, 2, 4)))


@dataclass(frozen=True)
class Staged(Engine):
    name = "staged"
    stages_operands = True
    shapes = TileShapes((_FRAGMENTS, (1, 2), (1, 2, 4), (1, 2, 4), (1,)), 64, 256)
    software_shapes = TileShapes(([(1, 1)], (1, 2), (1, 2, 4), (1, 2, 4), (1,)), 8, 128)
    inner_loop: ClassVar[str] = "dont_unroll"
    """Or Intel's compiler loads all of a step's fragments first, and spills them."""

    matrix_depth: int = 16

    @property
    def weight_layout(self) -> SlicedLayout:
        return SlicedLayout(depth=self.depth, limbs=1)

    def slicing(self, tile: Tile, steps: Size) -> Slicing:
        return Slicing(steps, tile.depth // self.depth, self.depth)

    def variants(self, tile: Tile, passes: Sequence[int], limit: int) -> Iterable[Tile]:
        return tile.most_buffered(passes, limit)


@dataclass(frozen=True)
class Large(Staged):
    """With only the tiles that beat direct loads."""

    shapes = TileShapes(([(4, 4)], (1, 2), (2,), (2,), (1,)), 1, 512)
    inner_loop = "unroll"


def offer(product: MatMul, in_half: bool, capabilities: Capabilities) -> Staged | None:
    matrix, subgroup = capabilities.matrix, capabilities.subgroup_size
    if not (
        matrix and subgroup and in_half and fragments.suits_matrices(product.dtype, capabilities)
    ):
        return None
    direct = fragments.offer(product, in_half, capabilities)
    if direct and not is_large(product, target_for(capabilities).cores):
        return None
    # With the slices of the direct engine, both read one copy of the weights.
    kind, depth = (Large, direct.depth) if direct else (Staged, SLICE_DEPTH)
    shape = matrix.rows, matrix.columns, depth, subgroup, fragments.MATRIX_LANES
    engine = kind(*shape, matrix_type="float16_t", matrix_depth=matrix.depth)
    return engine if _has_tiles(engine, capabilities) else None


@cache
def _has_tiles(engine: Staged, capabilities: Capabilities) -> bool:
    return bool(engine.tiles(capabilities))


def is_large(product: MatMul, cores: int) -> bool:
    rows, columns, depth = map(hint, (*product.shape[-2:], product.inputs[0].shape[-1]))
    if min(rows, columns) < MIN_SIDE or not all(isinstance(x, Packed) for x in product.inputs):
        return False
    if any(isinstance(x.inputs[0], Constant) for x in product.inputs):
        return False
    return hint(product.size) // MIN_SIDE**2 * (depth // MIN_DEPTH) >= MIN_GROUPS_PER_CORE * cores
