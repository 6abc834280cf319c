"""Recurrent cells. A stage is one phase of one step.

Where one workgroup gets through the weights quickly, it runs many stages in a row. Larger
weights are cut into slices, one for each workgroup, and the dispatch is repeated for each
stage: Vulkan lets workgroups wait for each other in no other way.
"""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.recurrence import LANES, Phase, Recurrence
from onnx2gpu.graph.sizes import Size, ceil_div
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.costs.recurrent import Problem, RecurrentTile
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Index, Provided, Value
from onnx2gpu_runtime.capabilities import Capabilities

MAX_ITERATION_STEPS = 1024
"""Keeps a dispatch far from any watchdog."""
LOOP_MARGIN = 4


def write(spec: KernelSpec) -> Iterator[Code]:
    source = Source(spec.capabilities)
    node = spec.result
    assert isinstance(node, Recurrence)
    _, weights, initial = node.inputs
    steps, directions, batch, vectors, units = node.shape
    _, gates, columns, _, _ = weights.shape
    assert spec.choice
    problem, tile, phases = spec.choice.problem, spec.tile, len(node.phases)

    step, direction, item, _, unit = position = tuple(
        map(variable, ("step", "direction", "item", "vector", "unit"), node.shape)
    )
    storage = spec.storage
    lane = variable(LANE, LANES)
    column = variable("column", problem.own_columns(tile) * tile.workers)
    place = direction, variable("gate", gates), column, unit, lane
    load = Function(source, "load_weights", ["direction", "gate", "unit", "column"], lane, LANES)
    load.returns(spec.evaluator().masked(weights, place, below(column, columns), 0))
    parameters = ["direction", "item", "vector", "unit"]
    first = spec.evaluator().value(initial, position[1:])
    Function(source, "load_initial", parameters, 0, 1).returns(first)
    address = Index(INT32, storage.address(position))
    Function(source, "address_of", ["step", *parameters], 0, 1).returns(address)
    for phase in node.phases:
        _write_updates(spec, source, node, phase, step, direction, item, unit)

    replacers = {v: number for number, phase in enumerate(node.phases) for v in phase.targets}
    iteration_stages = _iteration_stages(problem, tile, spec.capabilities)
    yield source.render(
        "recurrent",
        directions * ceil_div(batch, tile.items) * ceil_div(units, tile.units),
        tile.threads,
        operations=2 * steps * batch * weights.size,
        iterations=ceil_div(steps * phases, iteration_stages),
        node=node,
        tile=tile,
        replaced_in=[replacers[vector] for vector in range(vectors)],
        held=1 if spec.capabilities.software else problem.held_columns(tile, spec.options.target),
        iteration_stages=iteration_stages,
        lanes=LANES,
        type=source.type(node.dtype),
        binding=source.share(storage),
    )


def _write_updates(
    spec: KernelSpec, source: Source, node: Recurrence, phase: Phase, *position: Size
) -> None:
    """Write a function for each vector that the phase replaces."""
    inputs, _, initial = node.inputs
    step, direction, item, unit = position
    changing = int(node.shape[3])
    evaluator = spec.evaluator()

    def stand_in(value: Value) -> Tensor:
        evaluator.provided[scalar := Input((), node.dtype)] = value
        return scalar

    def held(name: str, count: int) -> list[Value]:
        return [Provided(node.dtype, f"{name}[{i}]", varies=False) for i in range(count)]

    arguments = (
        held("products", len(phase.gates)),
        [evaluator.value(inputs, (step, direction, item, g, unit)) for g in range(inputs.shape[3])],
        held("state", changing)
        + [
            evaluator.value(initial, (direction, item, vector, unit))
            for vector in range(changing, initial.shape[2])
        ],
    )
    results = phase.update(*(list(map(stand_in, values)) for values in arguments))
    type_name = source.type(node.dtype)
    arrays = f"{type_name} products[{len(phase.gates)}][1]", f"{type_name} state[{changing}][1]"
    parameters = ["step", "direction", "item", "unit", *arrays]
    for target, result in zip(phase.targets, results, strict=True):
        function = Function(source, f"update{target}", parameters, 0, 1, prefetches=True)
        function.returns(evaluator.value(result, ()))


def _iteration_stages(problem: Problem, tile: RecurrentTile, capabilities: Capabilities) -> int:
    """One, or else whole steps."""
    if tile.units < problem.units:
        return 1
    steps = MAX_ITERATION_STEPS
    if budget := capabilities.max_loop_iterations:
        each_gate = problem.own_columns(tile) * tile.items * LANES + tile.workers
        steps = min(steps, max(budget // (LOOP_MARGIN * problem.gates * each_gate), 1))
    return steps * problem.phases
