"""A kernel notes how far its results reach from zero, which saves dynamic quantisation a pass.

The two maxima start at zero and are raised by atomics, whose order does not matter.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import View
from onnx2gpu.graph.reduction import reach_source
from onnx2gpu.graph.sizes import same
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import PLAIN, Storage
from onnx2gpu_runtime.plan import Role

_FAMILIES = (
    "attention",
    "elementwise",
    "fma_attention",
    "matmul",
    "normalized window",
    "patch",
    "projection",
    "reduce",
    "window",
)


def gather_reach(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    """Replace each such reduction by a dispatch that clears its result, ahead of the producer."""
    by_result: dict[Storage | None, list[KernelSpec]] = {}
    for spec in specs:
        match by_result.get(_measured(spec)):
            case [producer] if _can_note(producer):
                noting = replace(producer, reach=spec.storage)
                by_result[producer.storage] = [replace(spec, family="clear"), noting]
            case _:
                by_result[spec.storage] = [spec]
    return [spec for group in by_result.values() for spec in group]


def _measured(spec: KernelSpec) -> Storage | None:
    """The stored tensor whose reach is all that a kernel computes."""
    storage, x = spec.storage, reach_source(spec.result)
    if (storage.role, storage.dtype, storage.layout) != (Role.SCRATCH, FLOAT32, PLAIN):
        return None
    while x not in spec.operands and isinstance(x, View) and _is_reordering(x):
        x = x.inputs[0]
    return None if x is None else spec.operands.get(x)


def _is_reordering(x: View) -> bool:
    return x.place is not None and same(x.size, x.inputs[0].size)


def _can_note(producer: KernelSpec) -> bool:
    has_subgroups = bool(producer.capabilities.subgroup_size)
    return producer.family in _FAMILIES and has_subgroups and producer.has_spare_bindings
