"""Recurrent cells. A stage is one phase of one step.

Where one workgroup gets through the weights quickly, it runs many stages in a row. Larger
weights are cut into slices, one for each workgroup, and the dispatch is repeated for each
stage: Vulkan lets workgroups wait for each other in no other way.
"""

from onnx2gpu.graph.dtypes import FLOAT16, INT32
from onnx2gpu.graph.recurrence import LANES, Phase, Recurrence
from onnx2gpu.graph.sizes import Size, ceil_div, hint
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.recurrent_costs import Problem, Sharing, candidates
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.values import Index, Provided, Value
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.errors import UnsupportedError

MAX_TURN_STEPS = 1024
"""Keeps a dispatch far from any watchdog."""
LOOP_MARGIN = 4


def build(job: Job) -> None:
    node = job.result
    assert isinstance(node, Recurrence)
    _, weights, initial = node.inputs
    steps, directions, batch, vectors, units = node.shape
    _, gates, columns, _, _ = weights.shape
    itemsize = (FLOAT16 if job.in_half(weights.dtype) else node.dtype).itemsize
    phases = len(node.phases)
    problem = Problem(hint(directions), hint(batch), hint(units), hint(gates), phases, itemsize)
    if not (options := candidates(problem, job.capabilities)):
        raise UnsupportedError(f"a hidden size of {units} exceeds this device's shared memory")
    sharing = job.choose(problem, options)

    step, direction, item, _, unit = position = tuple(
        map(variable, ("step", "direction", "item", "vector", "unit"), node.shape)
    )
    storage = job.allocate()
    lane = variable(LANE, LANES)
    column = variable("column", problem.own_columns(sharing) * sharing.workers)
    place = direction, variable("gate", gates), column, unit, lane
    load = Function(
        job.source, "load_weights", ["direction", "gate", "unit", "column"], lane, LANES
    )
    load.returns(job.evaluator().masked(weights, place, below(column, columns), 0))
    parameters = ["direction", "item", "vector", "unit"]
    first = job.evaluator().value(initial, position[1:])
    Function(job.source, "load_initial", parameters, 0, 1).returns(first)
    address = Index(INT32, storage.address(position))
    Function(job.source, "address_of", ["step", *parameters], 0, 1).returns(address)
    for phase in node.phases:
        _write_updates(job, node, phase, step, direction, item, unit)

    replacers = {v: number for number, phase in enumerate(node.phases) for v in phase.targets}
    turn_stages = _turn_stages(problem, sharing, job.capabilities)
    job.emit(
        "recurrent",
        directions * ceil_div(batch, sharing.items) * ceil_div(units, sharing.units),
        sharing.threads,
        operations=2 * steps * batch * weights.size,
        turns=ceil_div(steps * phases, turn_stages),
        node=node,
        sharing=sharing,
        replaced_in=[replacers[vector] for vector in range(vectors)],
        held=1 if job.capabilities.software else problem.held_columns(sharing),
        turn_stages=turn_stages,
        lanes=LANES,
        type=job.source.type(node.dtype),
        binding=job.source.share(storage),
    )


def _write_updates(job: Job, node: Recurrence, phase: Phase, *position: Size) -> None:
    """Write a function for each vector that the phase replaces."""
    inputs, _, initial = node.inputs
    step, direction, item, unit = position
    changing = int(node.shape[3])
    evaluator = job.evaluator()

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
    type_name = job.source.type(node.dtype)
    arrays = f"{type_name} products[{len(phase.gates)}][1]", f"{type_name} state[{changing}][1]"
    parameters = ["step", "direction", "item", "unit", *arrays]
    for target, result in zip(phase.targets, results, strict=True):
        function = Function(job.source, f"update{target}", parameters, 0, 1, prefetches=True)
        function.returns(evaluator.value(result, ()))


def _turn_stages(problem: Problem, sharing: Sharing, capabilities: Capabilities) -> int:
    """One, or else whole steps."""
    if sharing.units < problem.units:
        return 1
    steps = MAX_TURN_STEPS
    if budget := capabilities.max_loop_iterations:
        each_gate = problem.own_columns(sharing) * sharing.items * LANES + sharing.workers
        steps = min(steps, max(budget // (LOOP_MARGIN * problem.gates * each_gate), 1))
    return steps * problem.phases
