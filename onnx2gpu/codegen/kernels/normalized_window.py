"""A window and the reductions over its channels, in workgroups that have whole pixels."""

from collections.abc import Iterator

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import window as windows
from onnx2gpu.codegen.kernels.reduce import stage_of
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.reduction import Reduce, identity
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.normalized_window import QUAD, shares
from onnx2gpu.planner.positions import LANE, below, follow, variable
from onnx2gpu.planner.precision import row_errors
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided, Value

_PLACE = ["block", "vector", "y", "x"]


def write(spec: KernelSpec) -> Iterator[Code]:
    source, (sliding,), tile = Source(spec.capabilities), spec.producers, spec.tile
    (window,), x = sliding.anchors, sliding.result
    stages = [node for node in spec.anchors if isinstance(node, Reduce)]
    assert isinstance(window, Window) and spec.choice
    problem, blocking = spec.choice.problem, tile.blocking
    own, lane = shares(problem, tile), variable(LANE, QUAD)
    blocks, (image, _, *corner) = windows.write_loaders(sliding, source, problem.window, blocking)

    channel = variable("vector", own.quads) * QUAD + lane
    pixel, inside = windows.block_pixel(window, blocking, corner)
    overhang = below(channel, window.shape[1])
    positions, _ = follow(sliding.chain, (image, channel, *pixel))
    position, mask = positions[-1], inside + overhang

    def function(name: str, values: str, prefetches: bool = False) -> Function:
        return Function(source, name, [*_PLACE, f"float {values}[{QUAD}]"], lane, QUAD, prefetches)

    evaluator = sliding.evaluator({window: Provided(window.dtype, "totals")})
    evaluator.located.update(zip(sliding.chain, positions, strict=False))
    function("activate", "totals", prefetches=True).returns(evaluator.value(x, position, mask))
    provided: dict[Tensor, Value] = {x: Provided(x.dtype, "inputs")}
    for number, stage in enumerate(stages):
        fill = identity(stage.combiner, stage.dtype)
        terms = spec.evaluator(provided).masked(stage.inputs[0], position, mask, fill)
        function(f"load{number}", "inputs").returns(terms)
        provided[stage] = Provided(stage.dtype, f"reduced{number}", varies=False)
    store = function("store", "inputs", prefetches=True)
    write_epilogue(spec, store, provided, position, inside, overhang)

    errors = row_errors(spec.body, spec.operands) if source.can_report else None
    if errors is not None:
        source.enable_reports()
        row = replaced(position, stages[0].axes[0], 0)
        value = spec.evaluator(provided).masked(errors, row, inside, 0)
        Function(source, "row_errors", _PLACE, 0, 1).returns(value)
    yield source.render(
        "normalized_window",
        ceil_div(blocks, tile.blocks),
        own.threads,
        problem.subgroup,
        operations=windows.operations(window),
        tile=tile,
        shares=own,
        blocks=blocks,
        stages=[stage_of(source, stage) for stage in stages],
        checks_rows=errors is not None,
        **windows.sliding(spec, window, problem.window, blocking),
    )
