"""Depthwise convolution and pooling: a thread has a vector of channels of a block of pixels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from onnx2gpu.codegen import scalar_text
from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.small_sums import write_partial_sums
from onnx2gpu.codegen.source import Code, Source, whole_subgroup
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.reduction import identity
from onnx2gpu.graph.sizes import Size, ceil_div, product
from onnx2gpu.planner.costs.window import (
    Blocking,
    Problem,
    group_items,
)
from onnx2gpu.planner.kernels.window import blocks_of, plain_sides
from onnx2gpu.planner.kernels.window import regions as regions_of
from onnx2gpu.planner.positions import LANE, Mask, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided


def write(spec: KernelSpec) -> Iterator[Code]:
    source, (window,) = Source(spec.capabilities), spec.anchors
    assert isinstance(window, Window)
    assert spec.choice
    problem, blocking = spec.choice.problem, spec.tile
    blocks, first = write_loaders(spec, source, problem, blocking)
    vectors = ceil_div(window.shape[1], blocking.lanes)
    write_store(spec, source, window, blocking, ["block"], first)

    count, items = blocks * vectors, group_items(blocking)
    groups, threads, summing = ceil_div(count, items), items * blocking.workers, {}
    regions = regions_of(spec, blocking) if spec.sums else None
    subgroup = whole_subgroup(spec.capabilities.subgroup_size, threads) if regions else None
    if regions:
        groups, summing = regions.groups, write_partial_sums(spec, source, regions, subgroup)
    yield source.render(
        "window",
        groups,
        threads,
        subgroup,
        regions=regions,
        vectors=vectors,
        image_blocks=product(blocks_of(window, blocking)),
        operations=operations(window),
        count=count,
        blocks=blocks,
        run=_run(vectors, plain_sides(spec)),
        type=source.type(window.dtype),
        **summing,
        **sliding(spec, window, problem, blocking),
    )


def write_loaders(
    spec: KernelSpec, source: Source, problem: Problem, blocking: Blocking
) -> tuple[Size, Position]:
    """Write what `sliding.glsl` calls. Returns the count of blocks, and where one starts."""
    (window,) = spec.anchors
    assert isinstance(window, Window)
    geometry, (x, *weights) = window.geometry, window.inputs
    lanes, rank = blocking.lanes, len(geometry.kernel)
    lane = variable(LANE, lanes)
    images, channels, *_ = window.shape

    vectors = ceil_div(channels, lanes)
    channel = variable("vector", vectors) * lanes + lane
    block, blocks = blocking.sides(rank), (images, *blocks_of(window, blocking))
    image, *corner = unflatten_position(variable("block", product(blocks)), blocks)
    corner = [c * pixels for c, pixels in zip(corner, block, strict=True)]
    plane = unflatten_position(variable("plane", problem.taps[2]), geometry.kernel[:-2])

    def last(line: Size, column: Size) -> tuple[Size, ...]:
        return (*plane, line, column)[-rank:]

    line = variable("line", problem.lines(blocking.height))
    *pixel, start = geometry.source(tuple(corner), last(line, 0))
    pixel.append(start + variable("column", problem.offsets(blocking.width)[-1] + 1))
    mask = below(channel, channels)
    for c, pixels, length in zip(pixel, block, x.shape[2:], strict=True):
        mask += below(c, length) if pixels > 1 else ()
    value = spec.evaluator().value(x, (image, channel, *pixel), mask)
    parameters = ["block", "vector", "plane", "line", "column"]
    Function(source, "load_input", parameters, lane, lanes).returns(value)

    for weight in weights:
        tap = last(variable("line", problem.taps[1]), variable("tap", problem.taps[0]))
        value = spec.evaluator().value(weight, (*tap, channel), below(channel, channels))
        parameters = ["vector", "plane", "line", "tap"]
        Function(source, "load_weight", parameters, lane, lanes).returns(value)
    return product(blocks), (image, channel, *corner)


def block_pixel(
    window: Window, blocking: Blocking, corner: Sequence[Size]
) -> tuple[Position, Mask]:
    """Pixel (y, x) of the block with this corner, and whether the result has it."""
    offsets = [*[0] * len(corner), variable("y", blocking.height), variable("x", blocking.width)]
    pixel = tuple(c + offset for c, offset in zip(corner, offsets[-len(corner) :], strict=True))
    return pixel, tuple(itertools.chain(*map(below, pixel, window.shape[2:])))


def write_store(
    spec: KernelSpec,
    source: Source,
    window: Window,
    blocking: Blocking,
    names: list[str],
    first: Position,
) -> None:
    """Write `store` for pixel (y, x) of the block whose `first` position has these variables."""
    (image, channel, *corner), channels, lanes = first, window.shape[1], blocking.lanes
    pixel, inside = block_pixel(window, blocking, corner)
    parameters = [*names, "vector", "y", "x", f"{source.type(window.dtype)} totals[{lanes}]"]
    write_epilogue(
        spec,
        Function(source, "store", parameters, variable(LANE, lanes), lanes, prefetches=True),
        {window: Provided(window.dtype, "totals")},
        (image, channel, *pixel),
        mask=inside + below(channel // lanes, ceil_div(channels, lanes)),
        overhang=below(channel, channels),
    )


def sliding(
    spec: KernelSpec, window: Window, problem: Problem, blocking: Blocking
) -> dict[str, Any]:
    """The parameters of `sliding.glsl`."""
    offsets = problem.offsets(blocking.width)
    is_short = problem.inputs(blocking.height, blocking.width) <= problem.unrolled_loads
    return {
        "blocking": blocking,
        "taps": problem.taps,
        "line_stride": problem.strides[0],
        "offsets": offsets,
        "offset_of": [list(map(offsets.index, taps)) for taps in problem.columns(blocking.width)],
        "unroll_lines": is_short and not spec.capabilities.software,
        "weighted": problem.weighted,
        "identity": scalar_text.literal(identity(window.combiner, window.dtype), window.dtype),
        "combine": scalar_text.call(window.combiner, window.dtype, window.dtype, ["a", "b"]),
    }


def operations(window: Window) -> Size:
    return window.size * 2 * math.prod(window.geometry.kernel)


def _run(vectors: Size, plain_sides: int) -> Size:
    """How many neighbouring threads go along the channels, before they go along the pixels."""
    if plain_sides == 0:
        return vectors
    return 2 if plain_sides == 1 and isinstance(vectors, int) and vectors % 2 == 0 else 1
