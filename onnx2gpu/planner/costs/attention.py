"""The ways to share attention among subgroups, ranked by a model of the time that each takes."""

import itertools
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.storage import VECTOR_BYTES
from onnx2gpu.targets import Target

MAX_HELD_ELEMENTS = 2 * 16 * 64
"""Of a warp's results, in registers."""


class AttentionTile(NamedTuple):
    fragments: int
    """Of queries, for each warp."""
    query_warps: int
    """With different queries."""
    key_warps: int
    """Warps that share the keys."""


class Problem(NamedTuple):
    items: int
    queries: int
    blocks: int
    """Of keys: each is a slice of the second product."""
    width: int
    """Of the values, in whole fragments."""
    engine: Engine

    @property
    def row_stride(self) -> int:
        """In vectors of shared memory, which holds scores first and results last."""
        return max(self.width, self.engine.depth) // 4 | 1


def candidates(problem: Problem, target: Target) -> list[AttentionTile]:
    engine, capabilities = problem.engine, target.capabilities

    def fits(tile: AttentionTile) -> bool:
        warps = tile.query_warps * tile.key_warps
        rows = tile.fragments * engine.rows
        shared_bytes = warps * rows * (problem.row_stride + 1) * VECTOR_BYTES
        held = rows * problem.width * engine.limbs
        return (
            warps * engine.warp <= min(capabilities.max_threads, 256)
            and shared_bytes <= capabilities.shared_bytes
            and (tile.fragments == 1 or (held <= MAX_HELD_ELEMENTS and not capabilities.software))
        )

    def cost(tile: AttentionTile) -> float:
        """In blocks that a multiprocessor gets through when it is busy."""
        fragments, warps, key_warps = tile
        groups = problem.items * ceil_div(problem.queries, fragments * warps * engine.rows)
        resident = ceil_div(groups, capabilities.multiprocessors) * warps * key_warps
        each = ceil_div(problem.blocks, key_warps) * (1 + fragments + 0.5 / warps) + 2 * fragments
        return each * (max(resident, target.multiprocessor.busy_subgroups) + 0.1 * resident)

    options = itertools.starmap(AttentionTile, itertools.product((1, 2), (1, 2, 4), (1, 2, 4, 8)))
    return sorted(filter(fits, options), key=cost)
