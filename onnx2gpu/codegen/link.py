"""Numbers the buffers of scheduled dispatches, and gives them their memory."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from onnx2gpu.codegen.executable import Executable
from onnx2gpu.codegen.source import SIZES, Code
from onnx2gpu.graph.formulas import FormulaTable
from onnx2gpu.graph.sizes import Size, hint, is_live, round_up, with_room
from onnx2gpu.planner.memory import arrange
from onnx2gpu.planner.schedule import Use
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import GrowingLayout, Storage
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.plan import GRANULE, Binding, Buffer, Caches, Dispatch, Plan, Role

Stage = Sequence[tuple[KernelSpec | None, Code]]
"""Dispatches with no barrier between them. A prefetch computes no kernel."""

_LEAST_BYTES, _LEAST_OPERATIONS = 1 << 16, 1 << 27
"""Live sizes count as at least this much, which is too little to matter."""


def link(
    stages: Sequence[Stage],
    inputs: Sequence[Storage],
    outputs: Sequence[Storage],
    caches: Mapping[Storage, Storage],
    slices: Collection[Storage],
    capabilities: Capabilities,
    table: FormulaTable,
) -> Executable:
    """`caches` has, for each output that is written in place, the input that it continues."""
    codes = [code for stage in stages for _, code in stage]
    used = dict.fromkeys([*(use.storage for code in codes for use in code.uses), *inputs])
    numbers = {storage: number for number, storage in enumerate(used)}
    live: dict[Size, int] = {}
    constants = [_constants(code, live) for code in codes]
    growing = _cache_groups(inputs, outputs, caches)
    plan = Plan(
        buffers=tuple(Buffer(x.role, x.dtype, x.weight) for x in numbers),
        dispatches=tuple(
            Dispatch(code.shader, _bindings(code.uses, numbers), barrier, code.template, nodes)
            for stage in stages
            for position, (spec, code) in enumerate(stage)
            for barrier in [position == 0 and stage is not stages[0]]
            for nodes in [spec.nodes if spec else ()]
        ),
        inputs=tuple(numbers[x] for x in [*inputs, *[SIZES] * bool(live)]),
        outputs=tuple(numbers[x] for x in outputs),
        part_bytes=capabilities.max_binding_bytes,
        caches=tuple(growing.values()),
        updates=tuple(
            (inputs.index(caches[x]), number)
            for number, x in enumerate(outputs)
            if x in caches and not isinstance(x.layout, GrowingLayout)
        ),
        slices=tuple(inputs.index(x) for x in used if x in slices),
    )
    nbytes = [_nbytes(storage, len(live)) for storage in numbers]
    lifetimes = _lifetimes(stages, numbers)
    return Executable(
        plan,
        tuple(storage.layout.describe(len(storage.shape)) for storage in numbers),
        arrange(lifetimes, list(map(hint, nbytes)), capabilities.alignment, plan.part_bytes),
        capabilities.max_groups,
        nbytes=tuple(map(table.add, nbytes)),
        groups=tuple(table.add(code.groups) for code in codes),
        constants=tuple(tuple(map(table.add, sizes)) for sizes in constants),
        output_shapes=tuple(tuple(map(table.add, x.layout.padded(x.shape))) for x in outputs),
        iterations={
            i: table.add(x.iterations) for i, x in enumerate(codes) if x.iterations is not None
        },
        operations={
            i: table.add(_steady(x.operations, _LEAST_OPERATIONS))
            for i, x in enumerate(codes)
            if hint(x.operations)
        },
        appended=tuple(table.add(added) for _, added in growing),
        live=tuple(map(table.add, live)),
    )


def _constants(code: Code, live: dict[Size, int]) -> Sequence[Size]:
    if not any(use.storage is SIZES for use in code.uses):
        return code.constants
    return [live.setdefault(x, len(live)) if is_live(x) else x for x in code.constants]


def _nbytes(storage: Storage, live_count: int) -> Size:
    if storage is SIZES:
        return round_up(live_count * storage.dtype.itemsize, GRANULE)
    return (
        _steady(storage.nbytes, _LEAST_BYTES)
        if storage.role in (Role.INPUT, Role.SCRATCH)
        else storage.nbytes
    )


def _steady(size: Size, least: int) -> Size:
    """Rounded up if it is live, so that most calls find their commands recorded."""
    return with_room(size, least) if is_live(size) else size


def _cache_groups(
    inputs: Sequence[Storage], outputs: Sequence[Storage], caches: Mapping[Storage, Storage]
) -> dict[tuple[Size, Size], Caches]:
    """By their length and by how many entries a call adds."""
    groups: dict[tuple[Size, Size], list[tuple[int, int, int]]] = defaultdict(list)
    for number, output in enumerate(outputs):
        if isinstance(output.layout, GrowingLayout):
            cache, axis = caches[output], output.layout.growing_axis
            lengths = cache.shape[axis], output.shape[axis] - cache.shape[axis]
            groups[lengths].append((inputs.index(cache), number, axis))
    return {lengths: Caches(*zip(*group, strict=True)) for lengths, group in groups.items()}


def _bindings(uses: Sequence[Use], numbers: dict[Storage, int]) -> tuple[Binding, ...]:
    return tuple(
        Binding(numbers[use.storage], use.reads, use.writes, part)
        for use in uses
        for part in range(use.parts)
    )


def _lifetimes(stages: Sequence[Stage], numbers: dict[Storage, int]) -> dict[int, range]:
    lifetimes: dict[int, range] = {}
    for position, stage in enumerate(stages):
        for use in (use for _, code in stage for use in code.uses):
            if use.storage.role is Role.SCRATCH:
                number = numbers[use.storage]
                first = lifetimes[number].start if number in lifetimes else position
                lifetimes[number] = range(first, position + 1)
    return lifetimes
