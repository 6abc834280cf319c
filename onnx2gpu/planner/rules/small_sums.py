"""A small reduction works out the small sums before it, as in a squeeze-and-excite block.

Each of its workgroups does so for itself, in shared memory.
"""

from dataclasses import replace

from onnx2gpu.graph.dtypes import FLOAT32, is_computed_in_float32
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import hint, product
from onnx2gpu.planner.costs.reduce import thread_counts
from onnx2gpu.planner.kernels.reduce import PROLOGUE_BYTES, revisits_rows, subgroup_of
from onnx2gpu.planner.rules.rule import Rule, path_to_anchor
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

MAX_OWN_TERMS = 32
"""A thread of a full workgroup adds up this many in about the time that a dispatch costs."""
MAX_READER_TERMS = 1 << 18
"""More would need so many workgroups that repeating the sums in each would not pay."""
MAX_LEVELS = 8
"""Sums in one kernel; it bounds the time to plan and compile one."""


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    is_small = consumer.family == "reduce" and len(consumer.anchors) == 1
    return is_small and subgroup_of(consumer) is not None and can_precede(producer, consumer)


def can_precede(producer: KernelSpec, consumer: KernelSpec) -> bool:
    """Whether it is a plain sum of fixed size, which the consumer reads before its anchor."""
    if producer.family != "reduce" or len(producer.anchors) != 1:
        return False
    x, (node,) = producer.result, producer.anchors
    assert isinstance(node, Reduce)
    return (
        node.combiner == "add"
        and is_computed_in_float32(node.dtype)
        and isinstance(product(producer.terms_shape), int)
        and isinstance(x.size, int)
        and (x.dtype, x.size) == (node.dtype, hint(node.size))
        and not revisits_rows(producer)
        and path_to_anchor(producer, consumer) is not None
    )


def replacement(producer: KernelSpec, consumer: KernelSpec) -> KernelSpec:
    shared = Storage(Role.SHARED, FLOAT32, producer.result.shape)
    level = replace(producer, role=Role.SHARED, storage=shared, producers=())
    levels = *consumer.producers, *producer.producers, level
    return replace(
        consumer,
        operands={**consumer.operands, producer.result: shared},
        producers=tuple(sorted(levels, key=lambda x: x.result.serial)),
    )


def check(merged: KernelSpec) -> bool:
    most_terms = MAX_OWN_TERMS * thread_counts(merged.capabilities)[-1]
    is_quick = all(_terms(level) <= most_terms for level in merged.producers)
    return fits(merged) and is_quick and _terms(merged) <= MAX_READER_TERMS


def fits(merged: KernelSpec) -> bool:
    levels = merged.producers
    return (
        len(levels) <= MAX_LEVELS
        and sum(hint(level.storage.nbytes) for level in levels) <= PROLOGUE_BYTES
    )


def _terms(spec: KernelSpec) -> int:
    return hint(product(spec.terms_shape))


RULE = Rule(pattern, replacement, check)
