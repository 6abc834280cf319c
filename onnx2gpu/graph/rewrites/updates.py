"""Decides which caches of fixed size are written in place."""

from collections import Counter
from collections.abc import Collection, Sequence

from onnx2gpu.graph.caches import Update
from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.tensor import Tensor, ancestry


def update_in_place(outputs: Sequence[Tensor], allowed: Collection[Tensor]) -> list[Tensor]:
    """Keep the `allowed` updates that a redo can repeat, and make copies of all others.

    A redo finds the cache changed. So nothing else may read its old entries, and rounding may have
    no say in where the new ones go.
    """
    nodes = ancestry(outputs)
    readers = Counter(x for node in nodes for x in node.inputs)

    def is_repeatable(update: Tensor) -> bool:
        cache, _, starts = update.inputs
        return readers[cache] == 1 and not any(is_float(x.dtype) for x in ancestry([starts]))

    copies = {x for x in nodes if isinstance(x, Update) and not (x in allowed and is_repeatable(x))}
    return rewrite(outputs, _copied, only=copies) if copies else list(outputs)


def _copied(update: Tensor) -> Tensor:
    assert isinstance(update, Update)
    return update.copied()
