"""What every way to multiply tiles provides, and the tiles that it works on."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from onnx2gpu.graph.sizes import Size
from onnx2gpu.planner.storage import VECTOR_BYTES, SlicedLayout
from onnx2gpu_runtime.capabilities import Capabilities


class TileShapes(NamedTuple):
    axes: tuple[Sequence[Any], ...]
    """The choices of fragments along M and N and along K, and of warps along each."""
    least_threads: int
    most_threads: int


class Slicing(NamedTuple):
    """K as runs of slices. A template unrolls the phases of a run, so each is a constant."""

    runs: Size
    phases: int
    depth: int
    """Of a slice."""


@dataclass(frozen=True)
class Engine(ABC):
    """Multiplies fragments of `rows` by `depth` and `columns` by `depth`."""

    name: ClassVar[str]
    """Of its include in `shaders/mma/`, and of its rates in a target."""
    stages_operands: ClassVar[bool]
    """Whether a workgroup loads its operands together, into shared memory."""
    shapes: ClassVar[TileShapes]
    software_shapes: ClassVar[TileShapes]
    """Small shaders compile sooner on a software driver, and run no slower."""
    rolls_epilogue: ClassVar[bool] = False
    """Whether its epilogues are so long that fetching unrolled code would take longer than it."""

    rows: int
    columns: int
    depth: int
    """Of a slice, which is as many fragments as make whole vectors for each thread."""
    warp: int
    """The threads that multiply one fragment."""
    lanes: int
    """The elements of a vector that a thread finishes."""
    matrix_type: str | None = None
    """The type of its cooperative matrices, if it has any."""
    limbs: int = 1
    """Float32 goes on matrices as two bfloat16 limbs, the value and its rounding error."""

    @property
    def operand_lanes(self) -> int:
        """The elements of a vector that a thread loads."""
        return self.lanes

    @property
    def operand_parts(self) -> int:
        """The places in shared memory that such a vector takes."""
        return 1

    @property
    def multiplies_halves(self) -> bool:
        return self.matrix_type == "float16_t"

    @property
    def subgroup(self) -> int | None:
        """The size that its kernels ask for, if they need subgroups."""
        return self.warp if self.matrix_type else None

    @property
    def copies(self) -> int:
        """How many of a warp's threads load each element."""
        return 1

    @property
    def weight_layout(self) -> SlicedLayout | None:
        """How constant operands must be stored, unless any layout will do."""
        return None

    def with_plain_weights(self) -> Self:
        """For weights that others read too, a row at a time."""
        return self

    @abstractmethod
    def slicing(self, tile: "Tile", steps: Size) -> Slicing:
        """How its include numbers the slices of K."""

    @abstractmethod
    def variants(self, tile: "Tile", passes: Sequence[int], limit: int) -> Iterable["Tile"]:
        """The tile with each choice of buffers and passes worth trying, in `limit` vectors."""

    def tiles(self, capabilities: Capabilities) -> list["Tile"]:
        """All that fit the device."""
        shapes = self.software_shapes if capabilities.software else self.shapes
        most_threads = min(shapes.most_threads, capabilities.max_threads)
        limit = capabilities.shared_bytes // VECTOR_BYTES - 1  # one is for `split_k.glsl`
        found: list[Tile] = []
        for (down, across), deep, *warps in itertools.product(*shapes.axes):
            threads = self.warp * math.prod(warps)
            vectors = self.columns * across * warps[1] // self.lanes
            if shapes.least_threads <= threads <= most_threads and threads % vectors == 0:
                tile = Tile(self, (down, across, deep), tuple(warps), buffers=0, passes=1)
                passes = [n for n in range(1, down + 1) if down % n == 0]
                found += self.variants(tile, passes, limit)
        return found


@dataclass(frozen=True)
class Tile:
    engine: Engine = field(repr=False)
    fragments: tuple[int, int, int]
    """For each warp in each step: along M, N and K."""
    warps: tuple[int, int, int]
    """In the workgroup: along M, N and K."""
    buffers: int
    """Steps of the operands that are loaded ahead: into shared memory if the engine stages them,
    and else into registers."""
    passes: int
    """The results leave through shared memory, in this many bands of rows."""
    splits: int = 1
    """Workgroups that share K."""
    skew: int = 1
    """Neighbouring warps take so many steps in different orders, and so load for each other."""

    def having(self, buffers: int, passes: int) -> "Tile":
        return Tile(self.engine, self.fragments, self.warps, buffers, passes)

    def most_buffered(self, passes: Sequence[int], limit: int) -> list["Tile"]:
        """The variant with the most buffers and then the fewest passes, if any fits the limit."""
        options = (self.having(buffers, n) for buffers in (2, 1) for n in passes)
        return [x for x in options if x.shared_vectors <= limit][:1]

    @property
    def rows(self) -> int:
        return self.engine.rows * self.fragments[0] * self.warps[0]

    @property
    def columns(self) -> int:
        return self.engine.columns * self.fragments[1] * self.warps[1]

    @property
    def depth(self) -> int:
        return self.engine.depth * self.fragments[2] * self.warps[2]

    @property
    def threads(self) -> int:
        return self.engine.warp * math.prod(self.warps)

    @property
    def operand_stride(self) -> int:
        """In vectors. Odd, so that neighbouring rows lie in different banks."""
        return self.depth // self.engine.operand_lanes * self.engine.operand_parts | 1

    @property
    def result_stride(self) -> int:
        return self.columns // 4 | 1

    @property
    def shared_vectors(self) -> int:
        staged = self.buffers if self.engine.stages_operands else 0
        operands = staged * (self.rows + self.columns) * self.operand_stride
        return max(operands, self.warps[2] * self.rows // self.passes * self.result_stride)
