"""Recurrent cells. A stage is one phase of one step.

Where one workgroup gets through the weights quickly, it runs many stages in a row. Larger
weights are cut into slices, one for each workgroup, and the dispatch is repeated for each
stage: Vulkan lets workgroups wait for each other in no other way.
"""

from typing import NamedTuple

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.recurrence import Phase, Recurrence
from onnx2gpu.graph.sizes import Size, ceil_div, hint
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.threads import power_of_two_within
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.values import Index, Provided, Value
from onnx2gpu_runtime.errors import UnsupportedError

LANES = 4
RESIDENT_WEIGHTS = 100_000
"""One multiprocessor reads this many in about the time that a dispatch costs."""
MAX_ITEMS = 8
MAX_STAGES = 2048
"""In one dispatch, which keeps it far from any watchdog."""
LOOP_MARGIN = 16
"""For the short loops, in case the driver does not unroll them."""


class Sharing(NamedTuple):
    threads: int
    workers: int
    """Threads on each unit's products."""
    units: int
    """For each workgroup, and likewise `items` of the batch."""
    items: int
    stages: int
    """For each turn of the dispatch."""


def build(job: Job) -> None:
    node = job.result
    assert isinstance(node, Recurrence)
    _, weights, initial = node.inputs
    steps, directions, batch, _, units = node.shape
    step, direction, item, _, unit = position = tuple(
        map(variable, ("step", "direction", "item", "vector", "unit"), node.shape)
    )
    storage = job.allocate()

    lane = variable(LANE, LANES)
    k = variable("column", ceil_div(units, LANES)) * LANES + lane
    gate = variable("gate", weights.shape[1])
    load = Function(
        job.source, "load_weights", ["direction", "gate", "unit", "column"], lane, LANES
    )
    load.returns(job.evaluator().masked(weights, (direction, gate, unit, k), below(k, units), 0))
    place = ["direction", "item", "vector", "unit"]
    first = job.evaluator().value(initial, position[1:])
    Function(job.source, "load_initial", place, 0, 1).returns(first)
    address = Index(INT32, storage.address(position))
    Function(job.source, "address_of", ["step", *place], 0, 1).returns(address)
    for phase in node.phases:
        _write_updates(job, node, phase, step, direction, item, unit)

    sharing = _sharing(job, node)
    slices, stages = ceil_div(units, sharing.units), steps * len(node.phases)
    job.emit(
        "recurrent",
        directions * ceil_div(batch, sharing.items) * slices,
        sharing.threads,
        operations=2 * steps * batch * weights.size,
        turns=ceil_div(stages, sharing.stages),
        node=node,
        sharing=sharing,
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
        function = Function(job.source, f"update{target}", parameters, 0, 1)
        function.returns(evaluator.value(result, ()))


def _sharing(job: Job, node: Recurrence) -> Sharing:
    capabilities = job.capabilities
    _, directions, batch, _, units = map(hint, node.shape)
    gates = max(len(phase.gates) for phase in node.phases)
    columns = ceil_div(units, LANES)
    is_resident = hint(node.inputs[1].size) // directions <= RESIDENT_WEIGHTS * len(node.phases)

    # Shared memory holds, for each item, the vector and each thread's part of the products.
    room = capabilities.shared_bytes // max(node.dtype.itemsize, 4)
    spread = directions * batch // capabilities.multiprocessors if is_resident else batch
    items = power_of_two_within(min(spread, MAX_ITEMS, room // (2 * LANES * columns)))
    spare = (room // items - LANES * columns) // gates
    if spare < 1:
        raise UnsupportedError(f"a hidden size of {units} exceeds this device's shared memory")
    wanted = 64 if capabilities.software else 1024 if is_resident else 256
    threads = power_of_two_within(min(wanted, capabilities.max_threads, spare, 2 * units * columns))

    if is_resident:
        workers = power_of_two_within(min(max(threads // units, 8), columns, threads))
        passes = ceil_div(units, threads // workers)
        loops = ceil_div(items * units, threads) + passes * (ceil_div(columns, workers) + workers)
        budget = capabilities.max_loop_iterations
        stages = min(MAX_STAGES, budget // (LOOP_MARGIN * loops)) if budget else MAX_STAGES
        return Sharing(threads, workers, units, items, max(stages, 1))
    workers = min(8 if capabilities.software else 32, threads)
    return Sharing(threads, workers, threads // workers, items, stages=1)
