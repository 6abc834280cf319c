"""The planner's passes, in their order. Each reads the last one's result."""

from collections.abc import Mapping

from onnx2gpu.graph.tensor import Tensor, ancestry
from onnx2gpu.planner.fusion import fuse
from onnx2gpu.planner.layout import place
from onnx2gpu.planner.moments import share_moments
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.rules import merge
from onnx2gpu.planner.rules.reach import gather_reach
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.tiling import choose_tiles
from onnx2gpu_runtime.plan import Role


def plan_kernels(outputs: Mapping[Tensor, Role], options: Options) -> list[KernelSpec]:
    """`outputs` are neither empty nor inputs; each has the role that it leaves the plan in."""
    order = ancestry(outputs)
    fusion = fuse(order, outputs, options)
    placed = place(fusion, outputs, options)
    merged = gather_reach(merge(placed))
    return share_moments(choose_tiles(merged))
