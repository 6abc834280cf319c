"""A kernel also stores each workgroup's share of a sum over its result, as for a channel's mean.

The reduction then reads those in the place of its terms, and adds them in a fixed order. Where a
second sum only weighs the channels, as in squeeze-and-excite, the shares are of that one, and the
first needs no kernel.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import FLOAT32, is_computed_in_float32
from onnx2gpu.graph.movement import View, replaced
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import hint, same, same_shape
from onnx2gpu.graph.tensor import Elementwise, Tensor, ancestry
from onnx2gpu.planner import tiling
from onnx2gpu.planner.costs import small_sums as costs
from onnx2gpu.planner.kernels import FAMILIES, patch, reduce, window
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.kernels.small_sums import QUAD, Regions, partial_levels
from onnx2gpu.planner.positions import variable
from onnx2gpu.planner.rules.rule import inlined, path_to_anchor
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Layout, Storage
from onnx2gpu.planner.values import loads
from onnx2gpu_runtime.plan import Role

WORTHWHILE = 1.0
"""The most time that they may take, as a multiple of what they save."""
MAX_WEIGHED = 1024
"""Results of the second sum, of which every workgroup has a share."""
_OPERATIONS = 4
"""To round one result, mask it and add it."""

_REGIONS: dict[str, Callable[[KernelSpec, Any], Regions]] = {
    "patch": patch.regions,
    "window": window.regions,
}


def gather_partial_sums(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    readers: dict[Storage, list[KernelSpec]] = defaultdict(list)
    for spec in specs:
        for storage in dict.fromkeys(storage for _, storage in spec.bound_operands):
            readers[storage].append(spec)
    changed: dict[KernelSpec, KernelSpec | None] = {}
    for producer in filter(_can_sum, specs):
        mean = next((x for x in readers[producer.storage] if _sums_pixels(x, producer)), None)
        if mean is None:
            continue
        after = readers[mean.storage] if mean.role is Role.SCRATCH else []
        chains = [(mean, after[0])] if len(after) == 1 and _weighs(after[0], mean) else []
        for kernels in [*chains, (mean,)]:
            if pair := _shared_by_workgroups(producer, kernels):
                changed[mean] = None
                changed[producer], changed[kernels[-1]] = pair
                break
    return [kept for spec in specs if (kept := changed.get(spec, spec))]


def _can_sum(spec: KernelSpec) -> bool:
    return (
        spec.family in _REGIONS
        and not spec.chain
        and spec.has_spare_bindings
        and is_computed_in_float32(spec.result.dtype)
        and (spec.family != "window" or not window.plain_sides(spec))
    )


def _only_sum(spec: KernelSpec) -> Reduce | None:
    """If it is a kernel of one sum, whose terms it reads for nothing else."""
    match spec.family, spec.anchors:
        case "reduce", [Reduce(combiner="add") as node] if not spec.producers:
            users = [x for x in spec.body if node.inputs[0] in x.inputs]
            is_plain = users == [node] and not reduce.revisits_rows(spec)
            return node if is_plain and is_computed_in_float32(node.dtype) else None
    return None


def _sums_pixels(mean: KernelSpec, producer: KernelSpec) -> bool:
    node, x = _only_sum(mean), producer.result
    if node is None or not same_shape(node.shape, (*x.shape[:2], *[1] * (x.rank - 2))):
        return False
    terms = node.inputs[0]
    return min(node.axes) > 1 and (terms is x or (_is_cast(terms) and terms.inputs[0] is x))


def _is_cast(x: Tensor) -> bool:
    return isinstance(x, Elementwise) and x.function == "cast" and is_computed_in_float32(x.dtype)


def _weighs(second: KernelSpec, mean: KernelSpec) -> bool:
    """Whether its terms are the first sums, channel by channel, times what is known beforehand."""
    node, (total,) = _only_sum(second), mean.anchors
    if node is None or len(node.axes) > 1 or mean.result not in second.operands:
        return False
    (terms,), (axis,) = node.inputs, node.axes
    if not (isinstance(node.size, int) and node.size <= MAX_WEIGHED):
        return False
    if not (same(total.size, total.shape[1]) and same(total.size, terms.shape[axis])):
        return False
    both = inlined(mean, second, "reduce")
    rest = replace(both, body=tuple(x for x in both.body if x is not total))
    path = path_to_anchor(replace(mean, body=(total,)), rest)
    if path is None or not all(_is_linear(*pair) for pair in pairwise(path[:-1])):
        return False
    sums = Storage(Role.SHARED, FLOAT32, total.shape)
    position = tuple(variable(f"axis{i}", length) for i, length in enumerate(terms.shape))
    value = (
        replace(both, operands={**both.operands, total: sums}).evaluator().value(terms, position)
    )
    return all(
        same(x.address, position[axis]) if x.storage is sums else x.storage.role is Role.WEIGHT
        for x in loads(value)
    )


def _is_linear(x: Tensor, user: Tensor) -> bool:
    if isinstance(user, Elementwise) and user.function in ("mul", "div"):
        return user.inputs.count(x) == 1 and (user.function == "mul" or user.inputs[0] is x)
    return isinstance(user, View | Packed) or _is_cast(user)


def _shared_by_workgroups(
    producer: KernelSpec, kernels: Sequence[KernelSpec]
) -> tuple[KernelSpec, KernelSpec] | None:
    """The producer with its partial sums, and the last kernel as their reader, if that pays."""
    last, rank, regions_of = kernels[-1], FAMILIES[producer.family].rank, _REGIONS[producer.family]
    (node,) = last.anchors
    assert rank and isinstance(node, Reduce)
    problem, candidates = rank(producer)
    fitting = [x for x in candidates if _fits(regions_of(producer, x), producer)]
    if not fitting:
        return None
    # Tuning times each kernel alone, and would not see what more shares cost their reader.
    most = hint(regions_of(producer, fitting[0]).groups)
    fitting = [x for x in fitting if hint(regions_of(producer, x).groups) <= most]
    # The tile says how many shares there are, so it cannot wait for the tiling pass.
    choice = tiling.choose(Ranked(problem, fitting), producer.options)
    regions, (terms,), axis = regions_of(producer, choice.taken), node.inputs, node.axes[0]
    count, innermost = (regions.groups, axis) if len(kernels) > 1 else (regions.grid[1], 1)
    shape = replaced(node.shape, axis, count)
    partials = Storage(Role.SCRATCH, FLOAT32, shape, Layout(innermost, QUAD))

    whole = inlined(kernels[0], last, "reduce") if len(kernels) > 1 else last
    sums = replace(_part(whole, node, whole.operands), storage=partials, role=Role.SCRATCH)
    reader = _part(last, last.result, {**last.operands, terms: partials})
    levels = partial_levels(sums, regions, producer.capabilities.subgroup_size)
    target = producer.options.target
    added = costs.cycles(levels, 0, regions.threads, hint(regions.groups), target)
    added += hint(producer.result.size) / target.cores * _OPERATIONS * target.window.operation
    if added > WORTHWHILE * max(sum(map(reduce.cycles, kernels)) - reduce.cycles(reader), 1):
        return None
    return replace(producer, choice=choice, sums=sums), reader


def _fits(regions: Regions, producer: KernelSpec) -> bool:
    needed = regions.shared_bytes + sum(hint(x.nbytes) for x in regions.shared_tensors)
    return needed <= producer.capabilities.shared_bytes


def _part(spec: KernelSpec, result: Tensor, operands: Mapping[Tensor, Storage]) -> KernelSpec:
    """What a kernel needs for one of its nodes, given these operands."""
    needed = ancestry([result], operands.__contains__)
    return replace(
        spec,
        body=tuple(x for x in needed if x not in operands),
        operands={x: operands[x] for x in needed if x in operands},
        producers=(),
    )
