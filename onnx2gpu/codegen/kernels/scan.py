"""Running totals. A row is what one total runs along."""

from collections.abc import Callable, Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.movement import Position
from onnx2gpu.graph.scan import Scan
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.costs.scan import LANES
from onnx2gpu.planner.positions import LANE, Mask, position_of, sweep, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided, Value

Store = Callable[[Function, Value, Position, Mask], None]
"""Finishes a function as the store of some totals."""


def write(spec: KernelSpec) -> Iterator[Code]:
    storage = spec.storage

    def store(function: Function, totals: Value, position: Position, mask: Mask) -> None:
        masks = ((), mask) if storage.layout.lanes == LANES else (mask, ())
        function.stores(totals, storage, storage.address(position), *masks)

    yield accumulate(spec, store)


def accumulate(spec: KernelSpec, store: Store) -> Code:
    source, node = Source(spec.capabilities), spec.anchors[0]
    assert isinstance(node, Scan)
    contiguous = spec.contiguous_axis(node.inputs[0])
    others = sorted(set(range(node.rank)) - {node.axis}, key=lambda axis: axis == contiguous)
    lane = variable(LANE, LANES)
    rows = sweep("row", node.shape, others, 0, 1, 1)
    columns = sweep("column", node.shape, [node.axis], lane, LANES, LANES)
    position, mask = position_of(rows, columns), columns.mask

    for name, x in zip(("load_values", "load_groups"), node.inputs, strict=False):
        value = spec.evaluator().value(x, position, mask)
        Function(source, name, ["row", "column"], lane, LANES).returns(value)

    type_name = source.type(node.dtype)
    operands: dict[Tensor, Value] = {
        Input((), node.dtype): Provided(node.dtype, name, varies=False) for name in "ab"
    }
    combined = spec.evaluator(operands).value(node.combine(*operands), ())
    parameters = [f"{type_name} {name}[1]" for name in "ab"]
    Function(source, "combine_lanes", parameters, 0, 1).returns(combined)

    parameters = ["row", "column", f"{type_name} totals[{LANES}]"]
    function = Function(source, "store", parameters, lane, LANES)
    store(function, Provided(node.dtype, "totals"), position, mask)

    along_row = contiguous == node.axis
    threads, workers = spec.tile
    subgroup = spec.capabilities.subgroup_size
    shuffles = subgroup and along_row and workers % subgroup == 0 and node.dtype.itemsize <= 4
    return source.render(
        "scan",
        ceil_div(rows.count, threads // workers),
        threads,
        subgroup if shuffles else None,
        rows=rows.count,
        columns=columns.count,
        lanes=LANES,
        workers=workers,
        along_row=along_row,
        type=type_name,
        has_groups=len(node.inputs) > 1,
    )
