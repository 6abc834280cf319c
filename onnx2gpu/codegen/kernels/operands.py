"""The loaders of a product's operands, and the store of its result."""

from typing import NamedTuple

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Source
from onnx2gpu.graph.dtypes import FLOAT16
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.sizes import Shape, Size, product, same
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.kernels.matmul import loaded_nibbles
from onnx2gpu.planner.mma.engine import Engine, Slicing
from onnx2gpu.planner.positions import (
    LANE,
    below,
    broadcast_source,
    start_of_vector,
    variable,
    varies,
)
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.planner.values import Load, Provided, Value, loads


class Loader(NamedTuple):
    """How a template should use one."""

    last_row: Size | None
    """None if no tile hangs over it."""
    moves_halves: bool
    """Whether it gives 16 bytes as they are stored, and not an array of numbers."""
    limbs: int = 1
    """How many limbs of each number are stored apart."""
    scattered: bool = False
    """Whether neighbours along K lie apart in memory."""
    interleaved: bool = False
    """Whether a thread's vectors come with their pairs mixed, as `SlicedLayout` says."""


def write_loader(
    spec: KernelSpec,
    source: Source,
    name: str,
    x: Tensor,
    batch: Shape,
    engine: Engine,
    slicing: Slicing,
    tile_rows: int,
) -> Loader:
    """Write `load_NAME`, which reads a vector of a slice along K. Past K it gives zeros."""
    lanes, (rows, depth), (runs, phases, slice_depth) = engine.operand_lanes, x.shape[-2:], slicing
    storage = spec.operands.get(x)
    if sliced := storage.layout if storage and isinstance(storage.layout, SlicedLayout) else None:
        rows = sliced.sliced(x.shape)[-2]
    last_row = None if same(rows % tile_rows, 0) else rows - 1
    lane = variable(LANE, lanes)
    item = broadcast_source(batch_position(batch), batch, x.shape[:-2])
    number, row = variable("run", runs) * phases + variable("phase", phases), variable("row", rows)
    offset = variable("vector", slice_depth // lanes) * lanes + lane
    parameters = ["item", "row", "run", "phase", "vector", "limb"]
    function = Function(source, f"load_{name}", parameters, lane, lanes, prefetches=True)

    if storage and sliced:
        position = (*item, number, variable("limb", engine.limbs), row, offset)
        address = sliced.slice_address(position, x.shape)
        function.returns_bits(Load(x.dtype, storage, address, below(number * slice_depth, depth)))
        return Loader(last_row, True, engine.limbs, interleaved=sliced.interleaved > 1)

    k = number * slice_depth + offset
    if (blocks := loaded_nibbles(spec, x, engine)) is not None:
        (words, scales, zeros), first = blocks.inputs, k - lane
        evaluator, inside, block = spec.evaluator(), below(first, depth), first // blocks.block
        function.returns_nibbles(
            evaluator.value(words, (row, first // lanes), inside),
            evaluator.value(zeros, (row, block)[: zeros.rank], inside),
            evaluator.masked(scales, (row, block)[: scales.rank], inside, 0),
        )
        return Loader(last_row, moves_halves=True)

    value = spec.evaluator().masked(x, (*item, row, k), below(k, depth), 0)
    scattered = any(is_scattered(load.address, lane) for load in loads(value))
    if engine.matrix_type == "int8_t":
        function.returns_codes(value)
        return Loader(last_row, moves_halves=True, scattered=scattered)

    return Loader(last_row, write_operand(function, x, value, engine), 1, scattered)


def write_operand(function: Function, x: Tensor, value: Value, engine: Engine) -> bool:
    """Finish a loader of floats. Returns whether it moves halves as they are stored."""
    in_half = engine.multiplies_halves
    if moves_halves := in_half and function.moves_bits(value, FLOAT16):
        function.returns_bits(value)
    else:
        is_half_weight = x.is_fixed and x.dtype == FLOAT16  # which is as the model rounds it
        function.returns(value, to_half=in_half and not is_half_weight)
    return moves_halves


def write_store(
    spec: KernelSpec,
    source: Source,
    node: Tensor,
    lanes: int,
    tiled_rows: Size,
    tiled_columns: Size,
) -> bool:
    """Write `store`, which takes a vector of totals from anywhere in the tiles.

    Returns whether it scatters them.
    """
    rows, columns = node.shape[-2:]
    lane = variable(LANE, lanes)
    row, vector = variable("row", tiled_rows), variable("vector", tiled_columns // lanes)
    column = vector * lanes + lane
    parameters = ["item", "row", "vector", f"{source.type(node.dtype)} totals[{lanes}]"]
    address = write_epilogue(
        spec,
        Function(source, "store", parameters, lane, lanes, prefetches=True),
        {node: Provided(node.dtype, "totals")},
        (*batch_position(node.shape[:-2]), row, column),
        mask=below(row, rows) + below(vector * lanes, columns),
        overhang=below(column, columns),
    )
    return is_scattered(address, lane)


def is_scattered(address: Size, lane: Size) -> bool:
    return varies(address) and start_of_vector(address, lane) is None


def batch_position(batch: Shape) -> Position:
    return unflatten_position(variable("item", product(batch)), batch)
