"""Decides which tensors are stored. Each of those is one kernel, with all the rest inlined.

Products, windows and reductions are anchors: they shape a kernel. The elementwise nodes and
views after an anchor become its epilogue, and those before it become its loaders.
"""

from collections import defaultdict
from collections.abc import Collection

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.fusion.attention import attention_before
from onnx2gpu.planner.fusion.epilogues import grow_epilogue
from onnx2gpu.planner.fusion.limits import store_at_limits
from onnx2gpu.planner.fusion.partition import ANCHORS, INLINE, Fusion
from onnx2gpu.planner.fusion.rereads import store_what_is_reread
from onnx2gpu.planner.options import Options

__all__ = ["Fusion", "fuse"]


def fuse(order: list[Tensor], outputs: Collection[Tensor], options: Options) -> Fusion:
    capabilities = options.capabilities
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    depth: dict[Tensor, int] = {}
    for node in order:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
        depth[node] = max((depth[x] for x in node.inputs), default=0) + isinstance(node, ANCHORS)
    stored = {*outputs, *(node for node in order if not isinstance(node, ANCHORS + INLINE))}
    fusion = Fusion(order, users, stored, {})
    for node in order:
        inside = attention_before(node, options)
        if (
            inside
            and stored.isdisjoint(inside)
            and all({*users[x]} <= {*inside, node} for x in inside)
        ):
            fusion.sealed.update(inside)
            fusion.chains.update(dict.fromkeys(inside, ()))

    # Where two products meet, the later takes the sum, so the other can run beside its inputs.
    products = sorted((x for x in order if isinstance(x, MatMul | Window)), key=lambda x: -depth[x])
    for anchor in [*(x for x in order if isinstance(x, Reduce)), *products]:
        if anchor not in fusion.chains:
            grow_epilogue(anchor, fusion, capabilities)
    store_what_is_reread(fusion)
    count = None
    while count != len(stored):  # A cut is one more operand for the kernels that came before it.
        count = len(stored)
        store_at_limits(fusion, capabilities)
    return fusion
