"""Running totals. A row is what one total runs along."""

from collections.abc import Callable

from onnx2gpu.graph.cumulation import Cumulative
from onnx2gpu.graph.movement import Position
from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels.threads import power_of_two_within
from onnx2gpu.planner.positions import LANE, Guard, position_of, sweep, variable
from onnx2gpu.planner.values import Provided, Value

LANES = 4
THREADS = 512
BUSY_THREADS = 1024
"""For each multiprocessor."""
SECTOR = 8
"""This many neighbouring threads make good use of what they read."""
EXCHANGE_BYTES = 32
"""Of shared memory for each thread, at most."""


Store = Callable[[Function, Value, Position, Guard], None]
"""Finishes a function as the store of some totals."""


def build(job: Job) -> None:
    node = job.result
    assert isinstance(node, Cumulative)
    contiguous = job.context.contiguous_axis(node.inputs[0])
    lanes = LANES if contiguous == node.axis else 1
    storage = job.allocate(axis=contiguous, lanes=lanes)

    def store(function: Function, totals: Value, position: Position, guard: Guard) -> None:
        guards = ((), guard) if storage.layout.lanes == LANES else (guard, ())
        function.stores(totals, storage, storage.address(position), *guards)

    scan(job, node, store)


def scan(job: Job, node: Cumulative, store: Store) -> None:
    contiguous = job.context.contiguous_axis(node.inputs[0])
    others = sorted(set(range(node.rank)) - {node.axis}, key=lambda axis: axis == contiguous)
    lane = variable(LANE, LANES)
    rows = sweep("row", node.shape, others, 0, 1, 1)
    columns = sweep("column", node.shape, [node.axis], lane, LANES, LANES)
    position, guard = position_of(rows, columns), columns.guard

    for name, x in zip(("load_values", "load_groups"), node.inputs, strict=False):
        value = job.evaluator().value(x, position, guard)
        Function(job.source, name, ["row", "column"], lane, LANES).returns(value)

    type_name = job.source.type(node.dtype)
    operands: dict[Tensor, Value] = {
        Input((), node.dtype): Provided(node.dtype, name, varies=False) for name in "ab"
    }
    combined = job.evaluator(operands).value(node.combine(*operands), ())
    parameters = [f"{type_name} {name}[1]" for name in "ab"]
    Function(job.source, "combine_lanes", parameters, 0, 1).returns(combined)

    parameters = ["row", "column", f"{type_name} totals[{LANES}]"]
    function = Function(job.source, "store", parameters, lane, LANES)
    store(function, Provided(node.dtype, "totals"), position, guard)

    along_row = contiguous == node.axis
    threads, workers = _sharing(job, hint(rows.count), hint(columns.count), along_row)
    job.emit(
        "cumulate",
        ceil_div(rows.count, threads // workers),
        threads,
        rows=rows.count,
        columns=columns.count,
        lanes=LANES,
        workers=workers,
        along_row=along_row,
        type=type_name,
        has_groups=len(node.inputs) > 1,
    )


def _sharing(job: Job, rows: int, columns: int, along_row: bool) -> tuple[int, int]:
    """The threads of a workgroup, and how many of them work on each row."""
    capabilities = job.capabilities
    most = min(THREADS, capabilities.max_threads, capabilities.shared_bytes // EXCHANGE_BYTES)
    threads = 64 if capabilities.software else most
    wanted = ceil_div(capabilities.multiprocessors * BUSY_THREADS, rows)
    if along_row:
        workers = min(max(wanted, 4 * SECTOR), 2 * columns - 1, threads)
    else:
        workers = min(wanted, columns, threads // min(SECTOR, rows))
    return threads, power_of_two_within(workers)
