"""The ways to share attention among subgroups, ranked by a model of the time that each takes."""

import itertools
from typing import NamedTuple

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.storage import VECTOR_BYTES
from onnx2gpu.targets import Target

MAX_HELD_ELEMENTS = 2 * 16 * 64
"""Of a team's results, in registers."""


class Sharing(NamedTuple):
    fragments: int
    """Of queries, for each team."""
    teams: int
    """With different queries."""
    layers: int
    """Teams that share the keys."""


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


def candidates(problem: Problem, target: Target) -> list[Sharing]:
    engine, capabilities = problem.engine, target.capabilities

    def fits(sharing: Sharing) -> bool:
        teams = sharing.teams * sharing.layers
        rows = sharing.fragments * engine.rows
        shared_bytes = teams * rows * (problem.row_stride + 1) * VECTOR_BYTES
        held = rows * problem.width * engine.parts
        return (
            teams * engine.team <= min(capabilities.max_threads, 256)
            and shared_bytes <= capabilities.shared_bytes
            and (
                sharing.fragments == 1 or (held <= MAX_HELD_ELEMENTS and not capabilities.software)
            )
        )

    def cost(sharing: Sharing) -> float:
        """In blocks that a multiprocessor gets through when it is busy."""
        fragments, teams, layers = sharing
        groups = problem.items * ceil_div(problem.queries, fragments * teams * engine.rows)
        resident = ceil_div(groups, capabilities.multiprocessors) * teams * layers
        each = ceil_div(problem.blocks, layers) * (1 + fragments + 0.5 / teams) + 2 * fragments
        return each * (max(resident, target.multiprocessor.busy_subgroups) + 0.1 * resident)

    options = itertools.starmap(Sharing, itertools.product((1, 2), (1, 2, 4), (1, 2, 4, 8)))
    return sorted(filter(fits, options), key=cost)
