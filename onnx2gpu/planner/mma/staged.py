"""Subgroups multiply cooperative matrices, which they load from shared memory.

It takes matrices of any shape and needs no knowledge of their layout. Its barriers and its second
trip through the cache make it slower than loads straight from memory.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.sizes import Size
from onnx2gpu.planner.mma import fragments
from onnx2gpu.planner.mma.engine import Engine, Slicing, Tile, TileShapes
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu_runtime.capabilities import Capabilities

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


def offer(product: MatMul, in_half: bool, capabilities: Capabilities) -> Staged | None:
    matrix, subgroup = capabilities.matrix, capabilities.subgroup_size
    if not (
        matrix and subgroup and in_half and fragments.suits_matrices(product.dtype, capabilities)
    ):
        return None
    shape = matrix.rows, matrix.columns, SLICE_DEPTH, subgroup, fragments.MATRIX_LANES
    engine = Staged(*shape, matrix_type="float16_t", matrix_depth=matrix.depth)
    return engine if _has_tiles(engine, capabilities) else None


@cache
def _has_tiles(engine: Staged, capabilities: Capabilities) -> bool:
    return bool(engine.tiles(capabilities))
