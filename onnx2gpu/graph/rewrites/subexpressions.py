"""Computes only once what a model computes again, such as the mask of each layer."""

from collections.abc import Hashable, Sequence

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.tensor import Input, Tensor, ancestry


def merge_subexpressions(outputs: Sequence[Tensor]) -> list[Tensor]:
    first: dict[Hashable, Tensor] = {}

    def merged(node: Tensor) -> Tensor:
        return first.setdefault((node.form, node.inputs), node)

    # Each output needs a buffer of its own, and a `Packed` belongs to its one product.
    nodes = {x for x in ancestry(outputs) if not isinstance(x, Input | Packed)} - set(outputs)
    return rewrite(outputs, merged, only=nodes)
