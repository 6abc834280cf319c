"""Subgroups multiply cooperative matrices, which they load from shared memory.

Barriers make it slow to start, so it is for products of halves that are both wide and deep.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.sizes import Size, hint
from onnx2gpu.planner.mma import fragments
from onnx2gpu.planner.mma.engine import Engine, Slicing, Tile, TileShapes
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.targets import target_for
from onnx2gpu_runtime.capabilities import Capabilities

MIN_SIDE, MIN_DEPTH, MIN_GROUPS_PER_CORE = 128, 2048, 1.5
"""It pays where each core gets so many workgroups, each with a square tile and so much of K."""


@dataclass(frozen=True)
class Staged(Engine):
    name = "staged"
    stages_operands = True
    shapes = TileShapes(([(4, 4)], (1, 2), (2,), (2,), (1,)), 1, 512)
    software_shapes = TileShapes(([(1, 1)], (1, 2), (1, 2, 4), (1, 2, 4), (1,)), 8, 128)

    matrix_depth: int = 16

    @property
    def weight_layout(self) -> SlicedLayout:
        return SlicedLayout(depth=self.depth, limbs=1)

    def slicing(self, tile: Tile, steps: Size) -> Slicing:
        return Slicing(steps, tile.fragments[2], self.depth)

    def variants(self, tile: Tile, passes: Sequence[int], limit: int) -> Iterable[Tile]:
        return tile.most_buffered(passes, limit)


def offer(product: MatMul, in_half: bool, capabilities: Capabilities) -> Staged | None:
    """Its slices are those of the direct engine, so that both read one copy of the weights."""
    direct, matrix = fragments.offer(product, in_half, capabilities), capabilities.matrix
    if not (direct and matrix and in_half and is_large(product, target_for(capabilities).cores)):
        return None
    shape = direct.rows, direct.columns, direct.depth, direct.warp, direct.lanes
    engine = Staged(*shape, matrix_type="float16_t", matrix_depth=matrix.depth)
    return engine if engine.tiles(capabilities) else None


def is_large(product: MatMul, cores: int) -> bool:
    rows, columns, depth = map(hint, (*product.shape[-2:], product.inputs[0].shape[-1]))
    if min(rows, columns) < MIN_SIDE or not all(isinstance(x, Packed) for x in product.inputs):
        return False
    return hint(product.size) // MIN_SIDE**2 * (depth // MIN_DEPTH) >= MIN_GROUPS_PER_CORE * cores
