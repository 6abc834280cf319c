"""A convolution and the window after it in one kernel, which never stores what lies between."""

import math

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.dtypes import is_computed_in_float32
from onnx2gpu.graph.movement import Pad, Position, flatten_position, reindex, unflatten_position
from onnx2gpu.graph.sizes import Size, ceil_div, larger, product, round_up, same_shape, smaller
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import BetterApart, Context, Job
from onnx2gpu.planner.kernels import matmul
from onnx2gpu.planner.kernels import window as windows
from onnx2gpu.planner.kernels.patch_costs import QUAD, Patching, Problem, candidates
from onnx2gpu.planner.positions import LANE, below, follow, variable
from onnx2gpu.planner.values import Provided


def may_take(context: Context, x: Tensor) -> bool:
    """Whether `x` has a product's rows as its pixels, and only a window reads it."""
    fusion, reader = context.fusion, x
    if x.rank != 4:
        return False
    while not isinstance(reader, Window):
        users = fusion.users[reader]
        if len(users) != 1 or users[0].inputs[0] is not reader:
            return False
        (reader,) = users
        is_passing = reader not in fusion.stored and _keeps_channels(reader)
        if not is_passing and not isinstance(reader, Window):
            return False
    anchors = Job(context, x).anchors
    if len(anchors) != 1 or not isinstance(anchors[0], MatMul):
        return False
    images, channels, *plane = x.shape
    image, channel, *pixel = position = tuple(map(variable, "ncyx", x.shape))
    row = flatten_position((image, *pixel), (images, *plane))
    return (
        all(is_computed_in_float32(y.dtype) for y in (x, *anchors))
        and same_shape(anchors[0].shape, (1, images * product(plane), channels))
        and same_shape(follow(fusion.chains.get(x, ()), (0, row, channel))[0][-1], position)
    )


def _keeps_channels(x: Tensor) -> bool:
    if isinstance(x, Pad):
        return same_shape((x.before[1], x.shape[1]), (0, x.inputs[0].shape[1]))
    return isinstance(x, Packed)


def build(job: Job) -> None:
    node, window = job.anchors
    assert isinstance(node, MatMul)
    assert isinstance(window, Window)
    problem = Problem(
        matmul.problem_of(job, node),
        windows.problem_of(window, job.stored_type(half=True).itemsize, by_pixels=False),
        (window.geometry.strides[0], window.geometry.spans[0]),
    )
    if not (options := candidates(problem, job.capabilities)):
        raise BetterApart
    _emit(job, node, window, problem, job.choose(problem, options))


def _emit(job: Job, node: MatMul, window: Window, problem: Problem, patching: Patching) -> None:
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
        (x,) = job.postponed
        pixel = _unpadded(padded, x, patch_pixel(item, row))
        lengths = (x.shape[0], *x.shape[2:])
        nearest = [smaller(larger(c, 0), n - 1) for c, n in zip(pixel, lengths, strict=True)]
        return (0, flatten_position(nearest, lengths), k)[-a.rank :]

    patches = MatMul(reindex(a, (product(regions), math.prod(patch), a.shape[-1]), locate), b)
    parameters = matmul.write_tile(job, patches, tile)

    item, lanes = variable("item", product(regions)), tile.engine.lanes
    lane = variable(LANE, lanes)
    channel = variable("vector", tiled_channels // lanes) * lanes + lane
    image, *pixel = patch_pixel(item, variable("row", tile.rows))
    guard = below(channel, channels)
    for c, length in zip(pixel, padded.shape[2:], strict=True):
        guard += below(c, length)
    evaluator = job.evaluator({node: Provided(node.dtype, "totals")})
    names = ["item", "row", "vector", f"float totals[{lanes}]"]
    activate = Function(job.source, "activate", names, lane, lanes, prefetches=True)
    activate.returns(evaluator.value(padded, (image, channel, *pixel), guard))

    lane = variable(LANE, QUAD)
    channel = variable("vector", tiled_channels // QUAD) * QUAD + lane
    for weight in weights:
        tap = unflatten_position(variable("tap", math.prod(geometry.kernel)), geometry.kernel)
        function = Function(job.source, "weights", ["tap", "vector"], lane, QUAD, prefetches=True)
        function.returns(job.evaluator().value(weight, (*tap, channel), below(channel, channels)))

    image, top, left = first_pixel(item)
    down, across = unflatten_position(
        variable("block", math.prod(patching.blocks)), patching.blocks
    )
    first = image, channel, top + down * blocking.height, left + across
    windows.write_store(job, window, blocking, ["item", "block"], first, half=True)
    job.emit(
        "patch",
        product(regions) * (tiled_channels // tile.columns),
        operations=matmul.operations(node) + windows.operations(window),
        scatters=False,
        region=patching.blocks,
        patch_width=patch[1],
        block_step=(blocking.height * geometry.strides[0], geometry.strides[1]),
        line_step=geometry.dilations[0],
        **parameters,
        **windows.sliding(job, window, problem.window, blocking),
    )


def _unpadded(padded: Tensor, x: Tensor, pixel: Position) -> Position:
    """Where an image and a pixel of `padded` lie in `x`."""
    while padded is not x:
        if isinstance(padded, Pad):
            before = padded.before[0], *padded.before[2:]
            pixel = tuple(c - amount for c, amount in zip(pixel, before, strict=True))
        padded = padded.inputs[0]
    return pixel
