"""Decides which tensors are stored. Each of those is one kernel, with all the rest inlined.

Products, windows and reductions are anchors: they shape a kernel. The elementwise nodes and
views after an anchor become its epilogue, and those before it become its loaders.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.convolution import Window
from onnx2gpu.graph.dtypes import is_float, is_integer
from onnx2gpu.graph.movement import Concat, Iota, Lookup, Pad, View
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import ceil_div, hint, same_shape
from onnx2gpu.graph.tensor import Constant, Elementwise, Input, Sizes, Tensor, ancestry
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.patterns import attention_before
from onnx2gpu.planner.positions import Chain, keeps_vectors
from onnx2gpu_runtime.capabilities import Capabilities

ANCHORS = (MatMul, Window, Reduce)
INLINE = (Elementwise, View, Pad, Concat, Lookup, Iota, Packed, Sizes, Constant)

CHEAP = 4
"""This many operations are recomputed by each reader rather than stored."""
WORTH_A_DISPATCH = 1 << 20
"""Evaluating fewer elements than this is quicker than an extra dispatch."""
OPERATIONS_WORTH_A_DISPATCH = 1 << 25
MAX_INLINED = 96
"""Operations in one kernel; it bounds the time to compile one."""
MAX_OPERANDS = 24
MAX_KERNEL_NODES = 144
"""Each takes a few frames of Python's stack."""
STAGE_SHARED_BYTES = 4096
"""What each reduction of a kernel may need in the smallest workgroup."""
SHORT_ROW, SHORT_LAST_AXIS = 2048, 32_768
"""One workgroup can make several passes over such a row in the time of a few dispatches."""


@dataclass
class Fusion:
    order: list[Tensor]
    users: dict[Tensor, list[Tensor]]
    stored: set[Tensor]
    chains: dict[Tensor, Chain]
    """For anchors and the nodes of their epilogues, the views on the way from the anchor."""
    positions: set[Tensor]
    """Floats that are rounded to integers further on, which half precision would shift."""
    sealed: set[Tensor] = field(default_factory=set)
    """The scores and weights inside attention, which are never stored."""


def fuse(outputs: Sequence[Tensor], options: Options) -> Fusion:
    capabilities = options.capabilities
    order = ancestry(outputs)
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    depth: dict[Tensor, int] = {}
    for node in order:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
        depth[node] = max((depth[x] for x in node.inputs), default=0) + isinstance(node, ANCHORS)
    stored = {*outputs, *(node for node in order if not isinstance(node, ANCHORS + INLINE))}
    fusion = Fusion(order, users, stored, {}, _positions(order))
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
            _grow_epilogue(anchor, fusion, capabilities)
    _store_what_is_reread(fusion)
    count = None
    while count != len(stored):  # A cut is one more operand for the kernels that came before it.
        count = len(stored)
        _store_at_limits(fusion, capabilities)
    return fusion


def _positions(order: Sequence[Tensor]) -> set[Tensor]:
    found: set[Tensor] = set()
    for node in reversed(order):
        rounds = (
            isinstance(node, Elementwise) and node.function == "cast" and is_integer(node.dtype)
        )
        if (rounds or node in found) and isinstance(node, INLINE):
            found.update(x for x in node.inputs if is_float(x.dtype))
    return found


def _grow_epilogue(anchor: Tensor, fusion: Fusion, capabilities: Capabilities) -> None:
    """Take in users, up to the last one that every use of the anchor leads to."""
    members: dict[Tensor, Chain] = {anchor: ()}
    result = node = anchor
    frontier: list[tuple[int, Tensor]] = []
    queued: set[Tensor] = set()
    while node not in fusion.stored:
        for user in fusion.users[node]:
            if user not in queued:
                queued.add(user)
                heapq.heappush(frontier, (user.serial, user))
        _, node = heapq.heappop(frontier)
        chain = None if node in fusion.chains else _admit(node, anchor, members, capabilities)
        if chain is None or len(members) > MAX_INLINED // 2:
            break
        members[node] = chain
        is_useful = not isinstance(node, View) or node in fusion.stored
        if not frontier and (is_useful or keeps_vectors(anchor, chain)):
            result = node
    fusion.stored.add(result)
    fusion.chains.update({x: chain for x, chain in members.items() if x.serial <= result.serial})


def _admit(
    node: Tensor, anchor: Tensor, members: dict[Tensor, Chain], capabilities: Capabilities
) -> Chain | None:
    inside = [x for x in node.inputs if x in members]
    chain = members[inside[0]]
    if any(members[x] != chain for x in inside):
        return None
    if isinstance(node, View):
        return (*chain, node) if node.place else None
    if isinstance(node, Elementwise) and all(same_shape(x.shape, node.shape) for x in inside):
        return chain
    if isinstance(anchor, Reduce) and not chain and _can_revisit_rows(anchor, capabilities):
        whole = anchor.inputs[0].shape
        if isinstance(node, Elementwise) and same_shape(node.shape, whole):
            return chain
        if isinstance(node, Reduce) and node.axes == anchor.axes:
            stages = 1 + sum(isinstance(x, Reduce) for x in members)
            has_room = stages * STAGE_SHARED_BYTES < capabilities.shared_bytes
            return chain if has_room and same_shape(node.inputs[0].shape, whole) else None
    return None


def _can_revisit_rows(reduction: Reduce, capabilities: Capabilities) -> bool:
    """Whether a row can stay with one workgroup, as softmax and normalisations need."""
    rows = hint(reduction.size)
    length = hint(reduction.inputs[0].size) // rows
    if length > SHORT_LAST_AXIS * 8:
        return False
    short = SHORT_LAST_AXIS if reduction.axes == (reduction.rank - 1,) else SHORT_ROW
    return length <= short or rows >= 8 * capabilities.multiprocessors


class _Reading(NamedTuple):
    """How a reader evaluates a tensor that is inlined into it."""

    times: float = 1
    """For each element."""
    copies: int = 1
    """Of its code."""
    by_tiles: bool = False
    """Whether it is in the loader of a product or window, which should do no arithmetic."""


def _store_what_is_reread(fusion: Fusion) -> None:
    operations: dict[Tensor, int] = defaultdict(int)
    for node in fusion.order:
        if node not in fusion.stored and node not in fusion.chains:
            upstream = sum(operations[x] for x in dict.fromkeys(node.inputs))
            operations[node] = min(upstream + _is_operation(node), MAX_INLINED)

    readings: dict[Tensor, dict[Tensor, _Reading]] = defaultdict(dict)
    for node in reversed(fusion.order):
        own = readings.pop(node, {})
        if node not in fusion.stored and node not in fusion.chains:
            if _should_store(node, _total(own), operations[node], fusion):
                fusion.stored.add(_best_place(node, fusion))
                own = {node: _Reading()}
        elif node in fusion.stored:
            own = {node: _Reading()}
        for x in node.inputs:
            is_plain = node in fusion.sealed and isinstance(node, Packed)
            passed = {node: _Reading()} if is_plain else _passed_on(node, x, own)
            for reader, reading in passed.items():
                readings[x][reader] = max(reading, readings[x].get(reader, reading))


def _is_operation(node: Tensor) -> bool:
    if isinstance(node, Elementwise):
        return node.function not in ("copy", "cast", "round_cast")
    return isinstance(node, Lookup | Concat)


def _total(readings: dict[Tensor, _Reading]) -> _Reading:
    return _Reading(
        sum(reading.times for reading in readings.values()),
        sum(reading.copies for reading in readings.values()),
        any(reading.by_tiles for reading in readings.values()),
    )


def _passed_on(node: Tensor, x: Tensor, own: dict[Tensor, _Reading]) -> dict[Tensor, _Reading]:
    """Elementwise paths to one reader share their work; each view is a reader of its own."""
    growth = hint(node.size) / max(hint(x.size), 1)
    if isinstance(node, Elementwise | Reduce):
        return {k: r._replace(times=r.times * max(growth, 1)) for k, r in own.items()}
    total = _total(own)
    if isinstance(node, Packed):
        return {node: _Reading(node.rereads, total.copies, by_tiles=True)}
    return {node: total._replace(times=total.times * (growth if isinstance(node, View) else 1))}


def _should_store(node: Tensor, reading: _Reading, operations: int, fusion: Fusion) -> bool:
    if node.is_fixed or not operations:
        return False
    if isinstance(node, View):  # repeated shuffles of a concatenation would pile up
        base: Tensor = node
        while isinstance(base, View) and base not in fusion.stored:
            base = base.inputs[0]
        return isinstance(base, Concat) and any(isinstance(u, Concat) for u in fusion.users[node])
    if not _is_operation(node):
        return False
    if reading.copies > 1 and reading.copies * operations > MAX_INLINED:
        return True
    if reading.times <= 1:
        return False
    # Two kernels may round the same formula differently, which `equal` would notice.
    compared = any(isinstance(u, Elementwise) and u.function == "equal" for u in fusion.users[node])
    if compared and reading.copies > 1 and is_float(node.dtype):
        return True
    repeated = operations * (reading.times - 1) * hint(node.size)
    if operations > CHEAP and (reading.by_tiles or repeated > OPERATIONS_WORTH_A_DISPATCH):
        return True
    heavy = reading.times > 2 and reading.times * hint(node.size) > WORTH_A_DISPATCH
    return reading.by_tiles and heavy and not isinstance(node, Concat)


def _best_place(node: Tensor, fusion: Fusion) -> Tensor:
    """Store after the views that lead to a product, if there are any, in its layout."""
    place = node
    while len(users := fusion.users[place]) == 1 and place not in fusion.stored:
        place = users[0]
        if isinstance(place, Packed):
            return place
        if not isinstance(place, View) or not place.place:
            break
    return node


def _store_at_limits(fusion: Fusion, capabilities: Capabilities) -> None:
    """Cut kernels that would need too many bindings or too much code."""
    part_bytes = capabilities.max_binding_bytes
    parts: dict[Tensor, frozenset[Tensor]] = {}

    def is_operand(x: Tensor) -> bool:
        return x in fusion.stored or (isinstance(x, Constant) and hint(x.size) > 1)

    def gather(node: Tensor) -> frozenset[Tensor]:
        return frozenset(node.inputs).union(*(parts[x] for x in node.inputs if not is_operand(x)))

    def bindings(x: Tensor) -> int:
        nbytes = hint(x.size) * x.dtype.itemsize
        return 1 if nbytes <= part_bytes // 2 else 2 * ceil_div(nbytes, part_bytes)  # with padding

    def load(inside: frozenset[Tensor]) -> float:
        operands = sum(bindings(x) for x in inside if is_operand(x))
        return max(operands / budget, len(inside) / MAX_KERNEL_NODES)

    def is_worth_cutting(x: Tensor) -> bool:
        if is_operand(x) or x in fusion.sealed:
            return False
        binds_status = any(isinstance(y, Lookup) for y in (x, *parts[x]))
        return binds_status or load(parts[x]) > bindings(x) / budget

    for node in fusion.order:
        result_and_status = bindings(node) + 1
        budget = min(max(capabilities.max_bindings - result_and_status, 1), MAX_OPERANDS)
        while load(inside := gather(node)) > 1:
            cuts = list(filter(is_worth_cutting, node.inputs))
            if not cuts:
                break
            fusion.stored.add(max(cuts, key=lambda x: load(parts[x])))
        parts[node] = frozenset() if isinstance(node, Input) else inside
