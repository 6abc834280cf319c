"""Subgroups multiply cooperative matrices of 8-bit codes into exact int32 sums.

The operands go through shared memory as in `staged.py`, with twice as many in each vector.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.convolution import CODE_BLOCK, CODE_VECTOR
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.mma.engine import Tile, TileShapes
from onnx2gpu.planner.mma.fragments import MATRIX_LANES
from onnx2gpu.planner.mma.staged import Staged
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.targets import target_for
from onnx2gpu_runtime.capabilities import Capabilities

_UNROLLED_REGISTERS = 255
_FRAGMENTS = list(itertools.product((1, 2, 3, 4), (1, 2, 4)))


@dataclass(frozen=True)
class Integers(Staged):
    name = "integers"
    shapes = TileShapes((_FRAGMENTS, (1, 2, 4), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8)), 64, 256)
    software_shapes = TileShapes(([(1, 1)], (1,), (1, 2, 4), (1, 2, 4), (1, 2)), 8, 128)
    rolls_epilogue = True

    @property
    def operand_lanes(self) -> int:
        return CODE_VECTOR

    @property
    def operand_parts(self) -> int:
        """A matrix starts at a whole vector, so shallow ones fill only the first part of each."""
        return ceil_div(CODE_VECTOR, self.matrix_depth)

    def variants(self, tile: Tile, passes: Sequence[int], limit: int) -> Iterable[Tile]:
        loads_whole_rows = tile.threads % (tile.depth // CODE_VECTOR) == 0
        return super().variants(tile, passes, limit) if loads_whole_rows else []

    @property
    def weight_layout(self) -> SlicedLayout:
        return SlicedLayout(depth=self.depth, limbs=1, of_codes=True)


@dataclass(frozen=True)
class Unrolled(Integers):
    """Where there are registers for all the fragments of a step."""

    inner_loop = "unroll"


def offer(product: MatMul, in_half: bool, capabilities: Capabilities) -> Integers | None:
    return engine_of(capabilities) if product.on_codes else None


@cache
def engine_of(capabilities: Capabilities) -> Integers | None:
    matrix, subgroup = capabilities.matrix, capabilities.subgroup_size
    if not (matrix and matrix.int8 and subgroup):
        return None
    rows, columns, depth = matrix.int8
    shape = rows, columns, CODE_BLOCK, subgroup, MATRIX_LANES
    registers = target_for(capabilities).multiprocessor.thread_registers
    is_roomy = registers >= _UNROLLED_REGISTERS and not capabilities.software
    engine = (Unrolled if is_roomy else Integers)(*shape, matrix_type="int8_t", matrix_depth=depth)
    return engine if engine.tiles(capabilities) else None
