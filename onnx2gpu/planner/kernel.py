"""What a kernel family produces: a shader, and what its dispatch needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx2gpu.graph.sizes import Size
from onnx2gpu.planner.glsl.source import Access
from onnx2gpu_runtime.plan import Shader


@dataclass(frozen=True)
class Choice:
    """The configurations that would compute a kernel, best first by the rules."""

    key: str
    problem: Any
    candidates: Sequence[Any]
    taken: Any


@dataclass(frozen=True, eq=False)
class Kernel:
    family: str
    nodes: tuple[str, ...]
    shader: Shader
    accesses: Sequence[Access]
    groups: Size
    constants: Sequence[Size]
    operations: Size
    """Multiplications and additions of products and windows."""
    choice: Choice | None
    turns: Size | None
    """How often it runs in a row, if it is repeated."""
