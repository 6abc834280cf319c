"""A convolution and the window after it in one kernel, which never stores what lies between."""

import math
from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import matmul
from onnx2gpu.codegen.kernels import window as windows
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import Pad, Position, flatten_position, reindex, unflatten_position
from onnx2gpu.graph.sizes import Size, ceil_div, larger, product, round_up, smaller
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.patch import QUAD
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided


def write(spec: KernelSpec) -> Iterator[Code]:
    source, (node, window) = Source(spec.capabilities), spec.anchors
    assert isinstance(node, MatMul) and isinstance(window, Window) and spec.choice
    problem, patching = spec.choice.problem, spec.tile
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

    image, top, left = first_pixel(item)
    down, across = unflatten_position(
        variable("block", math.prod(patching.blocks)), patching.blocks
    )
    first = image, channel, top + down * blocking.height, left + across
    windows.write_store(spec, source, window, blocking, ["item", "block"], first)
    yield source.render(
        "patch",
        product(regions) * (tiled_channels // tile.columns),
        operations=matmul.operations(node) + windows.operations(window),
        scatters=False,
        region=patching.blocks,
        patch_width=patch[1],
        block_step=(blocking.height * geometry.strides[0], geometry.strides[1]),
        line_step=geometry.dilations[0],
        **parameters,
        **windows.sliding(spec, window, problem.window, blocking),
    )


def _unpadded(padded: Tensor, x: Tensor, pixel: Position) -> Position:
    """Where an image and a pixel of `padded` lie in `x`."""
    while padded is not x:
        if isinstance(padded, Pad):
            before = padded.before[0], *padded.before[2:]
            pixel = tuple(c - amount for c, amount in zip(pixel, before, strict=True))
        padded = padded.inputs[0]
    return pixel
