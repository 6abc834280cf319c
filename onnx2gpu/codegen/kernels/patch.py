"""A convolution and the window after it in one kernel, which never stores what lies between."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import matmul
from onnx2gpu.codegen.kernels import window as windows
from onnx2gpu.codegen.kernels.operands import write_loader
from onnx2gpu.codegen.small_sums import write_partial_sums
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import Pad, Position, flatten_position, reindex, unflatten_position
from onnx2gpu.graph.sizes import Size, ceil_div, larger, product, round_up, smaller
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.patch import QUAD, PatchTile, Problem
from onnx2gpu.planner.costs.projection import projection
from onnx2gpu.planner.kernels.patch import regions as regions_of
from onnx2gpu.planner.mma.engine import Slicing
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided


class _Patch(NamedTuple):
    """What has been written up to the window's totals."""

    groups: Size
    parameters: dict[str, Any]
    place: Callable[[Size], Position]
    """Where a block of the region starts, with the channel of a thread's quad."""


def write(spec: KernelSpec) -> Iterator[Code]:
    assert spec.choice
    source, (node, window), patching = Source(spec.capabilities), spec.anchors, spec.tile
    assert isinstance(node, MatMul) and isinstance(window, Window)
    groups, parameters, place = _write_patch(spec, source, spec.choice.problem, patching)
    first = place(variable("block", math.prod(patching.blocks)))
    windows.write_store(spec, source, window, patching.blocking, ["item", "block"], first)
    if spec.sums:
        shares = regions_of(spec, patching)
        parameters |= write_partial_sums(spec, source, shares, parameters["subgroup"])
    yield source.render("patch", groups, projection=None, **parameters)


def write_with_projection(spec: KernelSpec) -> Iterator[Code]:
    assert spec.choice
    source, (inner,), problem = Source(spec.capabilities), spec.producers, spec.choice.problem
    patching, (_, window, node) = spec.tile, spec.anchors
    assert isinstance(node, MatMul) and isinstance(window, Window)
    groups, parameters, place = _write_patch(inner, source, problem.patch, patching)
    tile, engine, pixels = patching.tile, patching.tile.engine, math.prod(patching.pixels)
    (images, channels, *plane), outputs = window.shape, problem.outputs

    image, channel, *corner = place(variable("block", math.prod(patching.blocks)))
    pixel, inside = windows.block_pixel(window, patching.blocking, corner)
    evaluator = inner.evaluator({window: Provided(window.dtype, "totals")})
    mask = inside + below(channel, channels)
    value = evaluator.masked(inner.result, (image, channel, *pixel), mask, 0)
    names = ["item", "block", "vector", "y", "x", f"float totals[{QUAD}]"]
    function = Function(source, "finish_window", names, variable(LANE, QUAD), QUAD, prefetches=True)
    function.returns(value, to_half=engine.multiplies_halves)

    own = projection(problem, pixels, tile.threads, tile.columns, spec.options.target)
    slicing = Slicing(int(own.jobs[2] * own.steps), 1, engine.depth)
    weights = write_loader(
        spec, source, "projection", node.inputs[1], (1,), engine, slicing, engine.columns
    )

    lanes, slot = engine.lanes, variable("pixel", pixels)
    lane, vectors = variable(LANE, lanes), ceil_div(outputs, lanes)
    image, _, top, left = place(slot // patching.height)
    pixel, column = (top + slot % patching.height, left), variable("vector", vectors) * lanes + lane
    names = ["item", "pixel", "vector", f"float totals[{lanes}]"]
    write_epilogue(
        spec,
        Function(source, "store", names, lane, lanes, prefetches=True),
        {node: Provided(node.dtype, "totals")},
        (0, flatten_position((image, *pixel), (images, *plane)), column),
        mask=tuple(itertools.chain(*map(below, pixel, plane))),
        overhang=below(column, outputs),
    )
    parameters["operations"] += matmul.operations(node)
    yield source.render(
        "patch",
        groups,
        projection=own,
        projection_operands={"projection": weights},
        projected_vectors=vectors,
        shared_vectors=max(tile.shared_vectors, own.shared_vectors),
        **parameters,
    )


def _write_patch(spec: KernelSpec, source: Source, problem: Problem, patching: PatchTile) -> _Patch:
    node, window = spec.anchors
    assert isinstance(node, MatMul) and isinstance(window, Window)
    tile, geometry, blocking = patching.tile, window.geometry, patching.blocking
    (a, b), (padded, *weights) = node.inputs, window.inputs
    images, channels, *output = window.shape
    region, patch = patching.pixels, problem.patch(patching.pixels)
    regions = (images, *map(ceil_div, output, region))
    tiled_channels = round_up(channels, tile.columns)

    def first_pixel(item: Size) -> Position:
        image, *place = unflatten_position(item, regions)
        return image, *(c * length for c, length in zip(place, region, strict=True))

    def patch_pixel(item: Size, row: Size) -> Position:
        """In the padded input."""
        image, *first = first_pixel(item)
        inside = unflatten_position(row, patch)
        axes = zip(first, geometry.strides, inside, strict=True)
        return image, *(c * stride + offset for c, stride, offset in axes)

    def locate(position: Position) -> Position:
        """Pixels in the padding repeat the nearest real one."""
        item, row, k = position
        x = spec.producers[0].result
        pixel = _unpadded(padded, x, patch_pixel(item, row))
        lengths = (x.shape[0], *x.shape[2:])
        nearest = [smaller(larger(c, 0), n - 1) for c, n in zip(pixel, lengths, strict=True)]
        return (0, flatten_position(nearest, lengths), k)[-a.rank :]

    patches = MatMul(reindex(a, (product(regions), math.prod(patch), a.shape[-1]), locate), b)
    parameters = matmul.write_tile(spec, source, patches, tile)

    item, lanes = variable("item", product(regions)), tile.engine.lanes
    lane = variable(LANE, lanes)
    channel = variable("vector", tiled_channels // lanes) * lanes + lane
    image, *pixel = patch_pixel(item, variable("row", tile.rows))
    mask = below(channel, channels)
    for c, length in zip(pixel, padded.shape[2:], strict=True):
        mask += below(c, length)
    evaluator = spec.evaluator({node: Provided(node.dtype, "totals")})
    names = ["item", "row", "vector", f"float totals[{lanes}]"]
    activate = Function(source, "activate", names, lane, lanes, prefetches=True)
    activate.returns(evaluator.value(padded, (image, channel, *pixel), mask))

    lane = variable(LANE, QUAD)
    channel = variable("vector", tiled_channels // QUAD) * QUAD + lane
    for weight in weights:
        tap = unflatten_position(variable("tap", math.prod(geometry.kernel)), geometry.kernel)
        function = Function(source, "weights", ["tap", "vector"], lane, QUAD, prefetches=True)
        function.returns(spec.evaluator().value(weight, (*tap, channel), below(channel, channels)))

    def place(block: Size) -> Position:
        (image, top, left), (down, across) = (
            first_pixel(item),
            unflatten_position(block, patching.blocks),
        )
        return image, channel, top + down * blocking.height, left + across

    parameters |= windows.sliding(spec, window, problem.window, blocking) | {
        "operations": matmul.operations(node) + windows.operations(window),
        "scatters": False,
        "region": patching.blocks,
        "patch_width": patch[1],
        "block_step": (blocking.height * geometry.strides[0], geometry.strides[1]),
        "line_step": geometry.dilations[0],
    }
    return _Patch(product(regions) * (tiled_channels // tile.columns), parameters, place)


def _unpadded(padded: Tensor, x: Tensor, pixel: Position) -> Position:
    """Where an image and a pixel of `padded` lie in `x`."""
    while padded is not x:
        if isinstance(padded, Pad):
            before = padded.before[0], *padded.before[2:]
            pixel = tuple(c - amount for c, amount in zip(pixel, before, strict=True))
        padded = padded.inputs[0]
    return pixel
