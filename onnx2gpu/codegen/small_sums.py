"""Writes what `small_sums.glsl` calls: for a kernel's prologue, or for its partial sums."""

from typing import Any

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Source
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import Position, replaced, unflatten_position
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import Size
from onnx2gpu.planner.costs.small_sums import Level
from onnx2gpu.planner.kernels import small_sums
from onnx2gpu.planner.kernels.small_sums import QUAD, Regions
from onnx2gpu.planner.positions import LANE, Mask, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu.planner.values import Load, Provided, Value


def write_prologue(
    spec: KernelSpec, source: Source, threads: int, subgroup: int | None
) -> list[Level]:
    """The sums that `rules/small_sums.py` gave it."""
    levels = small_sums.prologue(spec, threads, subgroup)
    for number, (producer, level) in enumerate(zip(spec.producers, levels, strict=True)):
        (node,), rows = producer.anchors, small_sums.rows_of(producer)
        terms, keep = _functions(source, number, level)
        terms.returns(producer.evaluator().masked(node.inputs[0], rows.position, rows.mask, 0))
        sums = Provided(node.dtype, "sums", varies=not rows.along_row)
        write_epilogue(producer, keep, {node: sums}, rows.result_position, (), rows.rows.mask)
    return levels


def write_partial_sums(
    spec: KernelSpec, source: Source, regions: Regions, subgroup: int | None
) -> dict[str, Any]:
    """Add up the `own_sums` of a workgroup's threads. Returns the parameters of the prelude."""
    assert spec.sums
    levels = small_sums.partial_levels(spec.sums, regions, subgroup)
    by_thread, by_channel = regions.shared_tensors
    _write_sharing(source, regions, by_thread)
    image, region, run = unflatten_position(variable("GROUP", regions.groups), regions.grid)
    first, (total, *weighing) = run * regions.channels, spec.sums.anchors

    row, column = _term(levels[0])
    terms, keep = _functions(source, 0, levels[0])
    inside = below(column, regions.rows)
    terms.returns(Load(FLOAT32, by_thread, by_thread.address((row, column)), inside))
    if not weighing:
        assert isinstance(total, Reduce)
        position = replaced((image, first + row, *[0] * (total.rank - 2)), total.axes[0], region)
        _keep(keep, spec.sums.storage, position, below(first + row, total.shape[1]))
    else:
        _keep(keep, by_channel, (row,))
        _write_weighing(spec.sums, source, levels[1], by_channel, first, regions.groups)
    return {"partial_sums": levels, "summed_lanes": regions.lanes}


def _write_sharing(source: Source, regions: Regions, by_thread: Storage) -> None:
    thread, lane = variable("THREAD", regions.threads), variable(LANE, regions.lanes)
    row, vector = unflatten_position(thread, (regions.threads, regions.channels // regions.lanes))
    address = by_thread.address((vector * regions.lanes + lane, row))
    function = Function(source, "share_own_sums", [], lane, regions.lanes)
    function.stores(Provided(FLOAT32, "own_sums"), by_thread, address, below(row, regions.rows))


def _write_weighing(
    sums: KernelSpec, source: Source, level: Level, by_channel: Storage, first: Size, groups: Size
) -> None:
    """The second sum, over the workgroup's own channels from the `first` on."""
    total, weighted = sums.anchors
    assert isinstance(weighted, Reduce)
    (row, column), (axis,) = _term(level), weighted.axes
    position = unflatten_position(row, weighted.shape)
    own: Value = Load(total.dtype, by_channel, column, ())
    channel = first + column
    terms, keep = _functions(source, 1, level)
    terms.returns(
        sums.evaluator({total: own}).masked(
            weighted.inputs[0], replaced(position, axis, channel), below(channel, total.shape[1]), 0
        )
    )
    _keep(keep, sums.storage, replaced(position, axis, variable("GROUP", groups)))


def _term(level: Level) -> tuple[Size, Size]:
    column = variable("column", level.columns) * QUAD + variable(LANE, QUAD)
    return variable("row", level.rows), column


def _functions(source: Source, number: int, level: Level) -> tuple[Function, Function]:
    """The loader of a level's terms, and the store of its sums."""
    lanes, width, early = level.lanes, level.width, level.prefetches
    sums = f"float sums[{width}]"
    return (
        Function(source, f"terms{number}", ["row", "column"], variable(LANE, lanes), lanes, early),
        Function(source, f"keep{number}", ["row", sums], variable(LANE, width), width, early),
    )


def _keep(function: Function, storage: Storage, position: Position, mask: Mask = ()) -> None:
    sums = Provided(FLOAT32, "sums", varies=False)
    function.stores(sums, storage, storage.address(position), mask)
