"""Fusion rules, which merge two kernels that both have anchors."""

from collections import Counter
from collections.abc import Sequence

from onnx2gpu.planner.fusion.limits import bindings
from onnx2gpu.planner.rules import (
    normalized_rows,
    patch,
    scatter_totals,
    sibling_products,
    small_sums,
)
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

RULES = [
    normalized_rows.RULE,
    patch.RULE,
    scatter_totals.RULE,
    sibling_products.RULE,
    small_sums.RULE,
]

_STATUS_BINDINGS = 1


def merge(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    """Offer the rules each producer with each of its consumers, in the order of the graph."""
    readers = Counter(storage for spec in specs for storage in spec.operands.values())
    by_result: dict[Storage, KernelSpec] = {}
    for spec in specs:
        for x, storage in list(spec.operands.items()):
            # A conversion that two products share is the result of only one of them.
            if storage.role is Role.SCRATCH and by_result[storage].result is x:
                spec = _merged(by_result[storage], spec, readers[storage]) or spec
        by_result[spec.storage] = spec
    return _without_unread(list(by_result.values()))


def _merged(producer: KernelSpec, consumer: KernelSpec, readers: int) -> KernelSpec | None:
    for rule in RULES:
        if (readers == 1 or rule.recomputes) and rule.pattern(producer, consumer):
            merged = rule.replacement(producer, consumer)
            if _can_bind(merged) and rule.check(merged):
                return merged
    return None


def _without_unread(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    kept, read = [], set[Storage]()
    for spec in reversed(specs):
        if spec.role is not Role.SCRATCH or spec.storage in read:
            kept.append(spec)
            read.update(storage for _, storage in spec.bound_operands)
    return kept[::-1]


def _can_bind(spec: KernelSpec) -> bool:
    tensors = {spec.result, *(x for x, _ in spec.bound_operands)}
    needed = sum(bindings(x, spec.capabilities) for x in tensors) + _STATUS_BINDINGS
    return needed <= spec.capabilities.max_bindings
