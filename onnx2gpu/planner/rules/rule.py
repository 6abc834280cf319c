"""What a fusion rule is, and the parts that rules share."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.spec import KernelSpec


class Rule(NamedTuple):
    """Merges a producer into the kernel that reads its result, which is then not stored."""

    pattern: Callable[[KernelSpec, KernelSpec], bool]
    """Whether a producer and its consumer are of the kind that the rule merges."""
    replacement: Callable[[KernelSpec, KernelSpec], KernelSpec | None]
    """The one kernel that takes their place, or None if it finds that there is no quicker one."""
    check: Callable[[KernelSpec], bool] = lambda merged: True
    """Whether that kernel is quicker than the two, by the cost model."""
    recomputes: bool = False
    """Whether it may take a producer that has other readers, which each compute it again."""


def inlined(producer: KernelSpec, consumer: KernelSpec, family: str) -> KernelSpec:
    """A kernel of some family that has the nodes and the operands of both."""
    operands = {**producer.operands, **consumer.operands}
    del operands[producer.result]
    return replace(
        consumer,
        family=family,
        body=tuple(sorted({*producer.body, *consumer.body}, key=lambda x: x.serial)),
        operands={x: operands[x] for x in sorted(operands, key=lambda x: x.serial)},
        engine=producer.engine or consumer.engine,
        producers=(*consumer.producers, producer),
    )


def path_to_anchor(producer: KernelSpec, consumer: KernelSpec) -> list[Tensor] | None:
    """The tensors from the producer's result to the consumer's anchor, if each has one user."""
    path, anchors = [producer.result], consumer.anchors
    while path[-1] not in anchors:
        users = [x for x in consumer.body if path[-1] in x.inputs]
        if len(users) != 1:
            return None
        path += users
    return path
