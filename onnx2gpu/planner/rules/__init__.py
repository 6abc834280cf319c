"""Fusion rules, which merge two kernels that both have anchors."""

from collections import Counter
from collections.abc import Sequence

from onnx2gpu.planner.fusion.limits import bindings
from onnx2gpu.planner.rules import patch, scatter_totals, small_sums
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

RULES = [patch.RULE, scatter_totals.RULE, small_sums.RULE]

_STATUS_BINDINGS = 1


def merge(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    """Offer the rules each producer whose result has one reader, in the order of the graph."""
    readers = Counter(storage for spec in specs for storage in spec.operands.values())
    by_result: dict[Storage, KernelSpec] = {}
    for spec in specs:
        for storage in list(spec.operands.values()):
            is_private = storage.role is Role.SCRATCH and readers[storage] == 1
            if is_private and (merged := _merged(by_result[storage], spec)):
                del by_result[storage]
                spec = merged
        by_result[spec.storage] = spec
    return list(by_result.values())


def _merged(producer: KernelSpec, consumer: KernelSpec) -> KernelSpec | None:
    if producer.result not in consumer.operands:  # It is read under the name of its twin.
        return None
    for rule in RULES:
        if rule.pattern(producer, consumer):
            merged = rule.replacement(producer, consumer)
            if _can_bind(merged) and rule.check(merged):
                return merged
    return None


def _can_bind(spec: KernelSpec) -> bool:
    kernels = spec, *spec.producers
    tensors = {spec.result, *(x for kernel in kernels for x in kernel.operands)}
    tensors -= {producer.result for producer in spec.producers}
    needed = sum(bindings(x, spec.capabilities) for x in tensors) + _STATUS_BINDINGS
    return needed <= spec.capabilities.max_bindings
