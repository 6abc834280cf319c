"""Stores the tensors whose readers would spend too long computing them again."""

from collections import Counter, defaultdict
from typing import NamedTuple

from onnx2gpu.graph.attention import Attention
from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.convolution import VECTOR
from onnx2gpu.graph.dtypes import is_code, is_float
from onnx2gpu.graph.movement import Concat, Lookup, View
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import hint, same
from onnx2gpu.graph.tensor import Elementwise, Tensor, ancestry
from onnx2gpu.planner.fusion.partition import MAX_INLINED, Fusion

CHEAP = 4
"""This many operations are recomputed by each reader rather than stored."""
WORTH_A_DISPATCH = 1 << 20
"""Evaluating fewer elements than this is quicker than an extra dispatch."""
OPERATIONS_WORTH_A_DISPATCH = 1 << 25


class _Reading(NamedTuple):
    """How a reader evaluates a tensor that is inlined into it."""

    times: float = 1
    """For each element."""
    copies: int = 1
    """Of its code."""
    by_tiles: bool = False
    """Whether it is in the loader of a product or window, which should do no arithmetic."""


def store_what_is_reread(fusion: Fusion) -> None:
    operations: dict[Tensor, int] = defaultdict(int)
    key_reads, shared = _reads_by_key(fusion), _shared_by_steps(fusion)
    for node in fusion.order:
        if node not in fusion.stored and node not in fusion.chains:
            upstream = sum(operations[x] for x in dict.fromkeys(node.inputs))
            operations[node] = min(upstream + _is_operation(node), MAX_INLINED)
            is_often = operations[node] * key_reads[node] > WORTH_A_DISPATCH
            is_shared = node in shared and operations[node] > 1
            if not node.is_fixed and (is_often or is_shared or _piles_up(node, fusion)):
                fusion.stored.add(node)
                operations[node] = 0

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
            for reader, reading in _passed_on(node, x, own).items():
                readings[x][reader] = max(reading, readings[x].get(reader, reading))


def _reads_by_key(fusion: Fusion) -> dict[Tensor, int]:
    """How many logits read each tensor that is the same for all queries, such as a padding mask."""

    def is_by_query(x: Tensor) -> bool:
        return isinstance(x, Elementwise) and x.rank > 1 and not same(x.shape[-2], 1)

    reads: dict[Tensor, int] = defaultdict(int)
    for logits in (x.inputs[3] for x in fusion.order if isinstance(x, Attention)):
        if is_by_query(logits):
            for x in ancestry([logits], lambda x: not is_by_query(x)):
                *_, queries, keys = 1, 1, *x.shape
                if same(queries, 1) and not same(keys, 1):
                    reads[x] += hint(logits.size)
    return reads


def _shared_by_steps(fusion: Fusion) -> set[Tensor]:
    """What several attentions for one query read, such as a mask or the sines of a position.

    They wait for every instruction, whereas one kernel for all of them runs beside the first layer.
    """

    def is_end(x: Tensor) -> bool:
        return x in fusion.stored or (x in fusion.chains and x not in fusion.sealed)

    steps = (x for x in fusion.order if isinstance(x, Attention) and same(x.shape[-2], 1))
    readers = Counter(x for step in steps for x in ancestry(step.inputs, is_end))
    return {
        x
        for x, count in readers.items()
        if count > 1 and any(readers[user] == 1 for user in fusion.users[x])
    } - fusion.sealed


def _piles_up(node: Tensor, fusion: Fusion) -> bool:
    """Whether it shuffles a concatenation for the next one, as may go on for many layers."""
    base = node
    while isinstance(base, View) and base not in fusion.stored:
        base = base.inputs[0]
    is_shuffle = base is not node and isinstance(base, Concat) and base not in fusion.stored
    return is_shuffle and any(isinstance(user, Concat) for user in fusion.users[node])


def _is_operation(node: Tensor) -> bool:
    if isinstance(node, Elementwise):
        return node.function not in ("copy", "cast", "round_cast")
    return isinstance(node, Lookup | Concat)


def _is_cast(node: Tensor) -> bool:
    return isinstance(node, Elementwise) and node.function == "cast"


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
        growth /= VECTOR if same(x.size, 1) else 1  # A scalar is computed once for all lanes.
        return {k: r._replace(times=r.times * max(growth, 1)) for k, r in own.items()}
    total = _total(own)
    if isinstance(node, Packed):
        return {node: _Reading(node.rereads, total.copies, by_tiles=True)}
    return {node: total._replace(times=total.times * (growth if isinstance(node, View) else 1))}


def _should_store(node: Tensor, reading: _Reading, operations: int, fusion: Fusion) -> bool:
    if node.is_fixed or not operations:
        return False
    if is_code(node.dtype) and reading.by_tiles and reading.times > 1 and _is_cast(node):
        return True  # Codes are smaller than what they are rounded from.
    if not _is_operation(node) or fusion.cheap_codes(node) is not None:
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
