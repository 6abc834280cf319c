"""Fusion rules, which merge two kernels that both have anchors."""

from collections import Counter
from collections.abc import Sequence

from onnx2gpu.planner.fusion.limits import bindings
from onnx2gpu.planner.rules import (
    gated_product,
    normalized_rows,
    normalized_window,
    patch,
    projection,
    scatter_totals,
    sibling_products,
    small_sums,
)
from onnx2gpu.planner.rules.partial_sums import gather_partial_sums
from onnx2gpu.planner.rules.rule import Rule
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

RULES = [
    normalized_rows.RULE,
    normalized_window.RULE,
    patch.RULE,
    scatter_totals.RULE,
    sibling_products.RULE,
]
LATE_RULES = [small_sums.RULE, gated_product.RULE, projection.RULE]
"""For what is left after `partial_sums.py`, which makes many sums small. And a product is
of more use in the patch after it than in the one before."""

_STATUS_BINDINGS = 1


def merge(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    return _offered(gather_partial_sums(_offered(specs, RULES)), LATE_RULES)


def _offered(specs: Sequence[KernelSpec], rules: Sequence[Rule]) -> list[KernelSpec]:
    """Offer the rules each producer with each of its consumers, in the order of the graph."""
    readers = Counter(storage for spec in specs for storage in spec.operands.values())
    by_result: dict[Storage, KernelSpec] = {}
    for spec in specs:
        for x, storage in list(spec.operands.items()):
            # A conversion that two products share is the result of only one of them.
            producer = by_result.get(storage) if storage.role is Role.SCRATCH else None
            if producer and producer.result is x:
                spec = _merged(producer, spec, readers[storage], rules) or spec
        by_result[spec.storage] = spec
    return _without_unread(list(by_result.values()))


def _merged(
    producer: KernelSpec, consumer: KernelSpec, readers: int, rules: Sequence[Rule]
) -> KernelSpec | None:
    for rule in rules:
        if (readers == 1 or rule.recomputes) and rule.pattern(producer, consumer):
            merged = rule.replacement(producer, consumer)
            if merged and _can_bind(merged) and rule.check(merged):
                return merged
    return None


def _without_unread(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    kept, read = [], set[Storage]()
    for spec in reversed(specs):
        if spec.role is not Role.SCRATCH or spec.storage in read or spec.sums:
            kept.append(spec)
            read.update(storage for _, storage in spec.bound_operands)
    return kept[::-1]


def _can_bind(spec: KernelSpec) -> bool:
    tensors = {spec.result, *(x for x, _ in spec.bound_operands)}
    needed = sum(bindings(x, spec.capabilities) for x in tensors) + _STATUS_BINDINGS
    return needed <= spec.capabilities.max_bindings
