"""Places packing conversions.

A loader can read any layout, an element at a time if it must. A conversion gets a dispatch of
its own only where a product would repeat that for long enough to pay for one.
"""

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32
from onnx2gpu.graph.sizes import hint
from onnx2gpu.planner.fusion import WORTH_A_DISPATCH
from onnx2gpu.planner.glsl.functions import is_gather
from onnx2gpu.planner.job import Context, Job
from onnx2gpu.planner.kernels import build
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.values import Evaluator, loads
from onnx2gpu_runtime.plan import Role

_LANES = 8
_MIN_REREADS = 3
"""Twice that for quantised weights, which are smaller to read as they are."""


def place_conversion(context: Context, packed: Packed) -> None:
    (x,) = packed.inputs
    if context.storage_of(packed) or packed in context.fusion.sealed or not packed.for_tiles:
        return
    least = _MIN_REREADS * (2 if packed.is_fixed else 1)
    if packed.rereads < least or hint(x.shape[packed.axis]) < _LANES:
        return
    if packed.rereads * hint(x.size) <= WORTH_A_DISPATCH:
        return
    if Job(context, packed).postponed:
        return
    in_half = context.options.in_half(x.dtype, [packed.origin])
    for twin in context.fusion.users[x]:
        stored = context.storages.get(twin) if isinstance(twin, Packed) else None
        is_alike = stored and stored.role is Role.SCRATCH and stored.layout.axis == packed.axis
        if stored and is_alike and (in_half or stored.dtype != FLOAT16):
            context.storages[packed] = stored
            return
    position, lane = probe(x.shape, packed.axis, _LANES)
    read = list(loads(Evaluator(context.storage_of).value(x, position)))
    too_wide = in_half and all(load.storage.dtype == FLOAT32 for load in read)
    # Quantised weights are expanded for the length of one product, and not by each of its tiles.
    if packed.is_fixed or too_wide or any(is_gather(load, lane, _LANES) for load in read):
        build(context, packed)
