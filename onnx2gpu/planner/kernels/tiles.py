"""The tiles that a matrix product can use."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from onnx2gpu.planner.engines import Engine
from onnx2gpu.planner.packing import VECTOR_BYTES
from onnx2gpu_runtime.capabilities import Capabilities


class _Shapes(NamedTuple):
    axes: tuple[Sequence[Any], ...]
    """The choices of fragments along M and N and along K, and of teams along each."""
    least_threads: int
    most_threads: int


_MATRIX_FRAGMENTS = list(itertools.product((1, 2, 3, 4), (1, 2, 4)))
_MATRIX_SHAPES = _Shapes(
    (_MATRIX_FRAGMENTS, (1, 2, 3, 4), (1, 2, 4, 8), (1, 2, 4), (1, 2, 3, 4, 6, 8, 16)), 64, 512
)
_FMA_FRAGMENTS = [(1, 1), (2, 1), (4, 1), (8, 1), (4, 2), (8, 2)]
_FMA_SHAPES = _Shapes(
    (_FMA_FRAGMENTS, (2, 4, 8), (4, 8, 16, 32), (2, 4, 8, 16), (1, 2, 4, 8)), 128, 256
)
_SOFTWARE_MATRIX_SHAPES = _Shapes(([(1, 1)], (1,), (1, 2, 4), (1, 2, 4), (1, 2)), 1, 128)
_SOFTWARE_FMA_SHAPES = _Shapes(([(2, 1), (4, 1)], (1, 2), (4, 8, 16), (2, 4, 8), (1, 2)), 32, 64)

_MOST_HELD_FRAGMENTS = 21
"""Of both operands in a step. More would not fit in registers."""
_LEAST_TO_WAIT, _MOST_TO_PREFETCH = 4, 12
"""Fragments of results. With fewer, a team has too little work to hide its loads behind, and with
more, too few registers to hold them in."""
_MODEST_VECTORS = 5
"""Of shared memory for each thread. More would crowd out the cache."""


@dataclass(frozen=True)
class Tile:
    engine: Engine = field(repr=False)
    fragments: tuple[int, int, int]
    """For each team in each step: along M, N and K."""
    teams: tuple[int, int, int]
    """In the workgroup: along M, N and K."""
    buffers: int
    """Steps of the operands that are loaded ahead: into registers for matrices, and else into
    shared memory."""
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
        return self.depth // self.engine.lanes | 1

    @property
    def result_stride(self) -> int:
        return self.columns // 4 | 1

    @property
    def shared_vectors(self) -> int:
        staged = 0 if self.engine.matrix_type else self.buffers
        operands = staged * (self.rows + self.columns) * self.operand_stride
        return max(operands, self.teams[2] * self.rows // self.passes * self.result_stride)


@cache
def tiles(engine: Engine, capabilities: Capabilities) -> list[Tile]:
    """Those that fit the device, with the most buffers and the fewest passes that suit them."""
    if capabilities.software:  # where small shaders compile sooner, and run no slower
        shapes = _SOFTWARE_MATRIX_SHAPES if engine.matrix_type else _SOFTWARE_FMA_SHAPES
    else:
        shapes = _MATRIX_SHAPES if engine.matrix_type else _FMA_SHAPES
    most_threads = min(shapes.most_threads, capabilities.max_threads)
    limit = capabilities.shared_bytes // VECTOR_BYTES - 1  # one is for `last_arrival.glsl`
    found: list[Tile] = []
    for (down, across), deep, *teams in itertools.product(*shapes.axes):
        threads = engine.team * math.prod(teams)
        vectors = engine.columns * across * teams[1] // engine.lanes
        if shapes.least_threads <= threads <= most_threads and threads % vectors == 0:
            tile = partial(Tile, engine, (down, across, deep), tuple(teams))
            passes = [n for n in range(1, down + 1) if down % n == 0]
            if not engine.matrix_type:
                options = (tile(buffers, n) for buffers in (2, 1) for n in passes)
                found += itertools.islice((x for x in options if x.shared_vectors <= limit), 1)
            elif buffers := _matrix_buffers(down, across, deep):
                modest = min(_MODEST_VECTORS * threads, limit)
                fewest = next((n for n in passes if tile(0, n).shared_vectors <= modest), down)
                found += (x for n in buffers if (x := tile(n, fewest)).shared_vectors <= limit)
    return found


def _matrix_buffers(down: int, across: int, deep: int) -> list[int]:
    """Whether a team may prefetch, and whether it may do without."""
    if deep * (down + across) > _MOST_HELD_FRAGMENTS:
        return []
    results = down * across
    return [1] * (results <= _MOST_TO_PREFETCH) + [0] * (deep % 2 and results >= _LEAST_TO_WAIT)
