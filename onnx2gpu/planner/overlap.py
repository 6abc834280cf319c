"""Decides how much of a graph runs on slices of its batch, while the next slice is uploaded.

It comes before there are kernels, so times are estimated from the device's peaks.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.rewrites.slices import in_slices, itemised, waists
from onnx2gpu.graph.sizes import hint
from onnx2gpu.graph.tensor import Elementwise, Input, Tensor, ancestry
from onnx2gpu.planner.options import Options

COUNTS = 2, 4, 8
UPLOAD_RATE = 25e9
"""Bytes a second over PCIe 5. A slower bus hides all the more work."""
SUBMISSION_SECONDS = 15e-6
"""What one more costs the host, and the device."""
LEAST_GAIN = 0.03
"""Of a call. Less is within the error of the estimates."""
_PRODUCT_EFFICIENCY = 0.7
_SPLIT_PRODUCTS = 3
"""Of bfloat16 parts, for one of float32."""


class Cut(NamedTuple):
    waist: Tensor
    slices: int
    gain: float
    """The share of a call that it saves."""


def overlap_upload(
    outputs: Sequence[Tensor], batch: Input | None, options: Options
) -> list[Tensor]:
    if batch is None:
        return list(outputs)
    cut = choose(list(_cuts(outputs, batch, options)), options)
    return in_slices(outputs, batch, cut.waist, cut.slices) if cut else list(outputs)


def choose(cuts: Sequence[Cut], options: Options) -> Cut | None:
    """The last of equals, to keep an epilogue whole. A CPU cannot copy and compute at once."""
    best = max(reversed(cuts), key=lambda cut: cut.gain, default=None)
    return best if best and best.gain >= LEAST_GAIN and not options.capabilities.software else None


def _cuts(outputs: Sequence[Tensor], batch: Input, options: Options) -> Iterator[Cut]:
    speeds, axes = options.target.speeds, itemised(outputs, batch)
    order = ancestry(outputs)
    upload = hint(batch.size) * batch.dtype.itemsize / UPLOAD_RATE
    anchors = {x: _work(x, options) for x in order if isinstance(x, MatMul | Window | Reduce)}
    call = upload + sum(anchors.values()) + len(anchors) * speeds.dispatch
    # Views lead into the loaders of the next kernel.
    ends = {x for x in waists(outputs, axes) if isinstance(x, Elementwise | Window)}
    work, latency, may_cut = 0.0, 0.0, False
    for node in axes:
        if node in anchors:
            work, latency = work + anchors[node], latency + speeds.dispatch
            may_cut = not isinstance(node, Reduce)  # which may be half of a normalisation
        if not (may_cut and node in ends):
            continue
        for count in (n for n in COUNTS if n <= hint(batch.shape[0])):
            arrival, computing = upload / count, latency + work / count
            pace = max(arrival, computing) + SUBMISSION_SECONDS
            join = speeds.dispatch + _traffic(node, options)
            sliced = arrival + (count - 1) * pace + computing + join
            yield Cut(node, count, (upload + latency + work - sliced) / call)


def _work(anchor: Tensor, options: Options) -> float:
    """The seconds that grow with the batch."""
    speeds, size = options.target.speeds, hint(anchor.size)
    if isinstance(anchor, Reduce):
        return _traffic(anchor.inputs[0], options) / 2
    if isinstance(anchor, Window):
        terms, rate = math.prod(anchor.geometry.kernel), speeds.arithmetic
    else:
        passes = 1 if options.in_half(anchor.dtype, ()) else _SPLIT_PRODUCTS
        matrices = speeds.matrices / passes if options.capabilities.matrix else 0.0
        terms, rate = hint(anchor.inputs[0].shape[-1]), max(matrices, speeds.arithmetic)
    return 2 * size * terms / (rate * _PRODUCT_EFFICIENCY) + _traffic(anchor, options)


def _traffic(x: Tensor, options: Options) -> float:
    """The seconds to write it and to read it."""
    itemsize = 2 if options.in_half(x.dtype, ()) else x.dtype.itemsize
    return 2 * hint(x.size) * itemsize / options.target.speeds.bandwidth
