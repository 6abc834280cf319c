"""Places packing conversions.

A loader can read any layout, an element at a time if it must. A conversion gets a dispatch of
its own only where a product or window would repeat that for long enough to pay for one.
"""

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32
from onnx2gpu.graph.sizes import hint
from onnx2gpu.planner.functions import is_gather
from onnx2gpu.planner.fusion import WORTH_A_DISPATCH
from onnx2gpu.planner.kernel import Context
from onnx2gpu.planner.kernels import build
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.values import Evaluator, loads

_LANES = 8
_MIN_REREADS = 3


def place_conversion(context: Context, packed: Packed) -> None:
    (x,) = packed.inputs
    if packed.is_fixed or packed.rereads < _MIN_REREADS or hint(x.shape[packed.axis]) < _LANES:
        return
    if packed.rereads * hint(x.size) <= WORTH_A_DISPATCH:
        return
    for twin in context.fusion.users[x]:
        if isinstance(twin, Packed) and twin.axis == packed.axis and twin in context.storages:
            if context.storages[twin].dtype != FLOAT16 or packed.origin not in context.options.wide:
                context.storages[packed] = context.storages[twin]
                return
    position, lane = probe(x.shape, packed.axis, _LANES)
    read = list(loads(Evaluator(context.storage_of).value(x, position)))
    in_half = context.options.half and packed.origin not in context.options.wide
    too_wide = in_half and all(load.storage.dtype == FLOAT32 for load in read)
    if too_wide or any(is_gather(load, lane, _LANES) for load in read):
        build(context, packed)
