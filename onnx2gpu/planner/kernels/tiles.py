"""The tiles that a matrix product can use, ranked by a model of what each costs."""

import itertools
import math
from functools import cache
from typing import ClassVar, NamedTuple

from dataclasses import dataclass, field

from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu_runtime.capabilities import Capabilities

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Engine:
    """What multiplies one fragment: a subgroup with cooperative matrices, or a thread."""

    rows: int
    columns: int
    depth: int
    team: int
    """Its threads."""
    matrix_type: str | None = None
    parts: int = 1
    """Float32 goes on matrices as two bfloat16 parts, the value and its rounding error."""

    FMA: ClassVar["Engine"]

    @property
    def lanes(self) -> int:
        """The elements in a vector of shared memory."""
        return 8 if self.matrix_type else 4


Engine.FMA = Engine(rows=1, columns=4, depth=4, team=1)


class Problem(NamedTuple):
    items: int
    rows: int
    columns: int
    depth: int
    engine: Engine
    can_split: bool


@dataclass(frozen=True)
class Tile:
    engine: Engine = field(repr=False)
    fragments: tuple[int, int, int]
    """For each team in each step: along M, N and K."""
    teams: tuple[int, int, int]
    """In the workgroup: along M, N and K."""
    prefetch: int
    """Steps that are loaded ahead, into registers."""
    buffers: int
    """With two copies of the tile in shared memory, a step needs one barrier and not two."""
    passes: int
    """The results leave through shared memory, in this many bands of rows."""
    splits: int = 1
    """Workgroups that share K."""

    @property
    def rows(self) -> int:
        return self.engine.rows * self.fragments[0] * self.teams[0]

    @property
    def columns(self) -> int:
        return self.engine.columns * self.fragments[1] * self.teams[1]

    @property
    def depth(self) -> int:
        return self.engine.depth * self.fragments[2] * self.teams[2]

    @property
    def threads(self) -> int:
        return self.engine.team * math.prod(self.teams)

    @property
    def operand_stride(self) -> int:
        """In vectors. Odd, so that neighbouring rows lie in different banks."""
        return self.depth // self.engine.lanes * self.engine.parts | 1

    @property
    def result_stride(self) -> int:
        return self.columns // 4 | 1

    @property
    def shared_vectors(self) -> int:
        operands = self.buffers * (self.rows + self.columns) * self.operand_stride
        return max(operands, self.teams[2] * self.rows // self.passes * self.result_stride)

    @property
    def registers(self) -> int:
        engine, (down, across, _) = self.engine, self.fragments
        totals = down * across * engine.rows * engine.columns // engine.team
        loads = ceil_div((self.rows + self.columns) * self.depth // engine.lanes, self.threads)
        fragments = 4 * engine.parts * (down + min(across, 2))
        return totals + loads * (4 * engine.parts * self.prefetch + 2) + fragments + 24


def candidates(problem: Problem, capabilities: Capabilities) -> list[Tile]:
    return _candidates(problem, capabilities)


@cache
def _tiles(engine: Engine, capabilities: Capabilities) -> list[Tile]:
    if engine.matrix_type:
        fragments = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 2), (2, 4), (4, 4)]
        teams = [(m, n, k) for m in (1, 2, 4, 8) for n in (1, 2, 4) for k in (1, 2, 4, 8)]
    else:
        fragments = [(2, 1), (4, 1), (8, 1), (4, 2), (8, 2)]
        teams = [(m, n, k) for m in (4, 8, 16, 32) for n in (2, 4, 8, 16) for k in (1, 2, 4, 8)]
    sizes = (32, 64) if capabilities.software else (128, 256)
    limit = capabilities.shared_bytes // VECTOR_BYTES - 1
    tiles = []
    for (down, across), team, deep in itertools.product(fragments, teams, (1, 2, 4, 8)):
        threads = engine.team * math.prod(team)
        if threads not in sizes or threads > capabilities.max_threads:
            continue
        if capabilities.software and (down * across > 4 or deep > 2):
            continue
        for prefetch in (1,) if capabilities.software else (1, 2, 4):
            fits = (
                tile
                for buffers in (2, 1)
                for passes in (1, 2, 4, 8)
                if passes <= down
                and (
                    tile := Tile(engine, (down, across, deep), team, prefetch, buffers, passes)
                ).shared_vectors
                <= limit
            )
            best = next(fits, None)
            if best and best.registers <= 232:
                tiles.append(best)
    return tiles


@cache
def _candidates(problem: Problem, capabilities: Capabilities) -> list[Tile]:
    from dataclasses import replace

    options = []
    for tile in _tiles(problem.engine, capabilities):
        steps = ceil_div(problem.depth, tile.depth)
        if tile.prefetch > steps:
            continue
        count = (
            problem.items
            * ceil_div(problem.rows, tile.rows)
            * ceil_div(problem.columns, tile.columns)
        )
        for splits in (1, 2, 3, 4, 6, 8):
            if splits == 1 or (
                problem.can_split
                and steps >= splits * tile.prefetch
                and count * splits <= 3 * capabilities.multiprocessors
            ):
                options.append(
                    (_cost(problem, tile, splits, capabilities), len(options), tile, splits)
                )
    return [replace(tile, splits=splits) for _, _, tile, splits in sorted(options)[:300]]


def _cost(problem: Problem, tile: Tile, splits: int, capabilities: Capabilities) -> float:
    engine = problem.engine
    rows, columns, depth, threads = tile.rows, tile.columns, tile.depth, tile.threads
    groups = (
        problem.items * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns) * splits
    )
    steps = ceil_div(ceil_div(problem.depth, depth), splits)
    load = ceil_div(groups, capabilities.multiprocessors)
    resident = max(1, min(65536 // (threads * tile.registers), 14000 // tile.shared_vectors))
    size = 16 // engine.lanes * engine.parts
    math_ = rows * columns * depth / (1200 / (2 * engine.parts - 1) if engine.matrix_type else 110)
    shared = (rows * (tile.teams[1] + 1) + columns * (tile.teams[0] + 1)) * depth * size / 128
    memory = (rows + columns) * depth * size / 40
    busy = max(math_, shared, memory) + 0.3 * (math_ + shared + memory)
    stall = 700 / tile.prefetch + 60 * (3 - tile.buffers)
    finish = rows * columns * (tile.teams[2] + 2) / 16
    waves = ceil_div(load, resident)
    return (
        load * (steps * busy + finish)
        + waves * (steps * stall + 1500 + 200 * tile.passes) / (1 + 0.3 * (min(load, resident) - 1))
        + (2500 + splits * rows * columns / 8 if splits > 1 else 0)
    )
