"""Decides which tensors are stored. Each of those is one kernel, with all the rest inlined.

Products, windows and reductions are anchors: they shape a kernel. The elementwise nodes and
views after an anchor become its epilogue, and those before it become its loaders.
"""

from collections import defaultdict
from collections.abc import Collection

from onnx2gpu.graph.attention import Attention, Scores
from onnx2gpu.graph.caches import Cache, Update
from onnx2gpu.graph.movement import Joined
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import same
from onnx2gpu.graph.tensor import Tensor, ancestry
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
    stored.update(node for node in order if isinstance(node, Joined))
    fusion = Fusion(order, users, stored, {})
    fusion.sealed = _inside_attention(order)
    fusion.chains.update(dict.fromkeys(fusion.sealed, ()))

    # Where two products meet, the later takes the sum, so the other can run beside its inputs.
    products = sorted(
        (x for x in order if isinstance(x, ANCHORS) and not isinstance(x, Reduce)),
        key=lambda x: -depth[x],
    )
    for anchor in [*(x for x in order if isinstance(x, Reduce)), *products]:
        if anchor not in fusion.chains:
            grow_epilogue(anchor, fusion, capabilities)
    store_what_is_reread(fusion)
    count = None
    while count != len(stored):  # A cut is one more operand for the kernels that came before it.
        count = len(stored)
        store_at_limits(fusion, capabilities)
    return fusion


def _inside_attention(order: list[Tensor]) -> set[Tensor]:
    """Its logits, and for one query the views of a cache, which storing would copy whole."""
    sealed: set[Tensor] = set()
    from_cache: set[Tensor] = set()
    for node in order:
        if isinstance(node, Scores) or (
            isinstance(node, INLINE) and not sealed.isdisjoint(node.inputs)
        ):
            sealed.add(node)
        if isinstance(node, INLINE) and any(
            isinstance(x, Cache | Update) or x in from_cache for x in node.inputs
        ):
            from_cache.add(node)
    for node in (x for x in order if isinstance(x, Attention)):
        _, keys, values, logits, *limit = node.inputs
        if limit:
            sealed.add(logits.inputs[0])  # One comparison is quicker than loading its result.
        if same(node.shape[-2], 1):
            sealed |= from_cache.intersection(
                ancestry([keys, values], lambda x: x not in from_cache)
            )
    return sealed
