"""Depthwise convolution and pooling: a thread has a vector of channels of a few pixels in a row."""

import math
from typing import NamedTuple

from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.movement import unflatten_position
from onnx2gpu.graph.reduction import identity
from onnx2gpu.graph.sizes import ceil_div, hint, product
from onnx2gpu.planner import scalar_text
from onnx2gpu.planner.functions import Function
from onnx2gpu.planner.kernel import Job
from onnx2gpu.planner.packing import lanes_for
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.values import Provided

BUSY_THREADS = 512
"""For each multiprocessor. Beyond this, more work for each thread is better than more threads."""
MAX_UNROLLED_LOADS = 64


class Blocking(NamedTuple):
    pixels: int
    lanes: int
    threads: int


def build(job: Job) -> None:
    (window,) = job.anchors
    assert isinstance(window, Window)
    geometry, (x, *weights) = window.geometry, window.inputs
    problem = ("window", [hint(n) for n in window.shape], geometry.kernel, geometry.strides)
    pixels, lanes, threads = job.choose(
        (problem, job.stored_type(True).name, len(weights)), _candidates(job, window)
    )
    images, channels, *rows, width = window.shape
    *tall, wide = geometry.kernel
    stride, dilation = geometry.strides[-1], geometry.dilations[-1]
    columns = sorted({p * stride + tap * dilation for p in range(pixels) for tap in range(wide)})

    blocks, vectors = (images, *rows, ceil_div(width, pixels)), ceil_div(channels, lanes)
    lane = variable(LANE, lanes)
    channel = variable("vector", vectors) * lanes + lane
    in_channels = below(channel, channels)
    image, *row, block = unflatten_position(variable("block", product(blocks)), blocks)
    tap_row = unflatten_position(variable("tap_row", math.prod(tall)), tall)

    *source, start = geometry.source((*row, block * pixels), (*tap_row, 0))
    column = start + variable("column", columns[-1] + 1)
    guard = in_channels + (below(column, x.shape[-1]) if pixels > 1 else ())
    value = job.evaluator().value(x, (image, channel, *source, column), guard)
    parameters = ["block", "vector", "tap_row", "column"]
    Function(job.source, "load_input", parameters, lane, lanes).returns(value)

    for weight in weights:
        value = job.evaluator().value(
            weight, (*tap_row, variable("tap", wide), channel), in_channels
        )
        Function(job.source, "load_weight", ["vector", "tap_row", "tap"], lane, lanes).returns(
            value
        )

    type_name = job.source.type(window.dtype)
    output = block * pixels + variable("pixel", pixels)
    parameters = ["block", "vector", "pixel", f"{type_name} totals[{lanes}]"]
    job.write_epilogue(
        Function(job.source, "store", parameters, lane, lanes),
        {window: Provided(window.dtype, "totals")},
        (image, channel, *row, output),
        half=bool(weights) or job.reads_half,
        guard=below(output, width),
        overhang=in_channels,
    )

    count = product(blocks) * vectors
    job.emit(
        "window",
        ceil_div(count, threads),
        threads,
        operations=window.size * 2 * math.prod(geometry.kernel),
        count=count,
        vectors=vectors,
        type=type_name,
        lanes=lanes,
        pixels=pixels,
        tap_rows=math.prod(tall),
        taps=wide,
        stride=stride,
        dilation=dilation,
        columns=columns,
        unroll=len(columns) * math.prod(tall) <= MAX_UNROLLED_LOADS
        and not job.capabilities.software,
        weighted=bool(weights),
        identity=scalar_text.literal(identity(window.combiner, window.dtype), window.dtype),
        combine=scalar_text.call(window.combiner, window.dtype, window.dtype, ["a", "b"]),
    )


def _candidates(job: Job, window: Window) -> list[Blocking]:
    capabilities = job.capabilities
    widest = lanes_for(job.stored_type(True))
    busy = BUSY_THREADS * capabilities.multiprocessors
    width = hint(window.shape[-1])

    def badness(blocking: Blocking) -> tuple[float, int]:
        per_thread = blocking.pixels * blocking.lanes
        waste = ceil_div(width, blocking.pixels) * blocking.pixels / width
        ideal = min(max(hint(window.size) / busy, 4), 4 * widest)
        return abs(
            math.log2(per_thread / ideal)
        ) + 2 * waste + 0.1 * blocking.pixels, blocking.threads

    return sorted(
        (
            Blocking(pixels, lanes, threads)
            for pixels in ((1, 2) if capabilities.software else (1, 2, 4, 8))
            for lanes in {4, widest}
            for threads in (128, 256)
            if pixels <= width and threads <= capabilities.max_threads
        ),
        key=badness,
    )
