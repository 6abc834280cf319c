"""What the planner asks of a kernel family."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx2gpu.graph.movement import Position
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import follow, vector_axis
from onnx2gpu.planner.spec import Kernel, KernelSpec, Placement
from onnx2gpu.planner.storage import lanes_for


class Ranked(NamedTuple):
    problem: Hashable
    """All that the ranking depends on. Tuning remembers its winners by this."""
    candidates: Sequence[Any]
    """Tiles, best first."""


@dataclass(frozen=True)
class Family:
    place: Callable[[Kernel], Placement] = Kernel.placement
    """By default the result is plain, and not in half precision."""
    rank: Callable[[KernelSpec], Ranked] | None = None
    engine: Callable[[Sequence[Tensor], Sequence[str], Options], Engine | None] = lambda *_: None
    """From a kernel's anchors and the names of its nodes."""


def epilogue_placement(
    kernel: Kernel, position: Position, lane: Size, lanes: int, half: bool
) -> Placement:
    """The layout in which vectors at a position of the anchor are still vectors when stored."""
    target = follow(kernel.chain, position)[0][-1]
    lanes = max(lanes, lanes_for(kernel.stored_type(half)))
    return kernel.placement(half, vector_axis(target, lane), lanes)
