"""A convolution as a tiled product, in which an item is a rectangle of pixels."""

from collections.abc import Iterator

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels.matmul import render_tiles, tile_parameters
from onnx2gpu.codegen.kernels.operands import is_scattered, write_loader, write_operand
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.convolution import Convolution
from onnx2gpu.graph.sizes import Size, ceil_div, round_up
from onnx2gpu.planner.mma.halo import HaloTile
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided

_PIXEL = ["image", "y", "x"]


def write(spec: KernelSpec) -> Iterator[Code]:
    source, (node,), tile = Source(spec.capabilities), spec.anchors, spec.tile
    assert spec.choice and isinstance(node, Convolution)
    filters, engine = node.inputs[1], tile.engine
    images, *lengths, _ = node.shape
    height, width = (1, *lengths)[-2:]
    steps = ceil_div(int(filters.shape[-1]), tile.depth)

    _write_pixels(spec, source, node, tile, steps)
    weights = write_loader(
        spec, source, "b", filters, (1,), engine, engine.slicing(tile, steps), tile.columns
    )
    parameters = tile_parameters(spec, source, tile, tile.rows, steps, {"b": weights}) | {
        "scatters": _write_store(spec, source, node, tile),
        "height": height,
        "width": width,
        "kernel": spec.choice.problem.kernel,
        "dilations": (1, *node.geometry.dilations)[-2:],
    }
    rectangles = images * ceil_div(height, tile.height) * ceil_div(width, tile.width)
    yield render_tiles(spec, source, rectangles, node.size * filters.shape[-1] * 2, parameters)


def _write_pixels(
    spec: KernelSpec, source: Source, node: Convolution, tile: HaloTile, steps: int
) -> None:
    """Write `load_pixel`, which reads a vector of channels. Past the last it gives zeros."""
    padded, lanes = node.inputs[0], tile.engine.lanes
    images, channels, *lengths = padded.shape
    lane, blocks = variable(LANE, lanes), steps * tile.channels // node.block
    vector = variable("vector", node.block // lanes)
    channel = variable("block", blocks) * node.block + vector * lanes + lane
    position = variable("image", images), channel, *_place(lengths)
    value = spec.evaluator().masked(padded, position, below(channel, channels), 0)
    function = Function(source, "load_pixel", [*_PIXEL, "block", "vector"], lane, lanes, True)
    write_operand(function, padded, value, tile.engine)


def _write_store(spec: KernelSpec, source: Source, node: Convolution, tile: HaloTile) -> bool:
    """Write `store_pixel`, and return whether it scatters a vector."""
    lanes, (images, *lengths, outputs) = tile.engine.lanes, node.shape
    lane = variable(LANE, lanes)
    vector = variable("vector", round_up(outputs, tile.columns) // lanes)
    column = vector * lanes + lane
    parameters = [*_PIXEL, "vector", f"float totals[{lanes}]"]
    address = write_epilogue(
        spec,
        Function(source, "store_pixel", parameters, lane, lanes, prefetches=True),
        {node: Provided(node.dtype, "totals")},
        (variable("image", images), *_place(lengths), column),
        mask=below(vector * lanes, outputs),
        overhang=below(column, outputs),
    )
    return is_scattered(address, lane)


def _place(lengths: list[Size]) -> list[Size]:
    return list(map(variable, _PIXEL[-len(lengths) :], lengths))
