"""Running totals. A row is what one total runs along."""

from onnx2gpu.graph.scan import Scan
from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.planner.costs.scan import LANES, Problem, tile_for
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.spec import Kernel, KernelSpec, Placement


def place(kernel: Kernel) -> Placement:
    node = kernel.result
    assert isinstance(node, Scan)
    contiguous = kernel.contiguous_axis(node.inputs[0])
    return kernel.placement(axis=contiguous, lanes=LANES if contiguous == node.axis else 1)


def rank(spec: KernelSpec) -> Ranked:
    node = spec.anchors[0]
    assert isinstance(node, Scan)
    length = hint(node.shape[node.axis])
    along_row = spec.contiguous_axis(node.inputs[0]) == node.axis
    problem = Problem(hint(node.size) // length, ceil_div(length, LANES), along_row)
    return Ranked(problem, [tile_for(problem, spec.options.target)])
