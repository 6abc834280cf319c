"""Numbers the buffers of scheduled dispatches, and gives them their memory."""

from collections.abc import Sequence

from onnx2gpu.codegen.executable import Executable
from onnx2gpu.codegen.source import Code
from onnx2gpu.graph.formulas import FormulaTable
from onnx2gpu.graph.sizes import hint
from onnx2gpu.planner.memory import arrange
from onnx2gpu.planner.schedule import Use
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.plan import Binding, Buffer, Dispatch, Plan, Role

Stage = Sequence[tuple[KernelSpec, Code]]
"""Dispatches with no barrier between them."""


def link(
    stages: Sequence[Stage],
    inputs: Sequence[Storage],
    outputs: Sequence[Storage],
    capabilities: Capabilities,
    table: FormulaTable,
) -> Executable:
    codes = [code for stage in stages for _, code in stage]
    used = dict.fromkeys(use.storage for code in codes for use in code.uses)
    numbers = {storage: number for number, storage in enumerate(used)}
    plan = Plan(
        buffers=tuple(Buffer(x.role, x.dtype, x.weight) for x in numbers),
        dispatches=tuple(
            Dispatch(code.shader, _bindings(code.uses, numbers), barrier, code.template, spec.nodes)
            for stage in stages
            for position, (spec, code) in enumerate(stage)
            for barrier in [position == 0 and stage is not stages[0]]
        ),
        inputs=tuple(numbers[x] for x in inputs),
        outputs=tuple(numbers[x] for x in outputs),
        part_bytes=capabilities.max_binding_bytes,
    )
    today = [hint(storage.nbytes) for storage in numbers]
    return Executable(
        plan,
        tuple(storage.layout.describe(len(storage.shape)) for storage in numbers),
        arrange(_lifetimes(stages, numbers), today, capabilities.alignment),
        capabilities.max_groups,
        nbytes=tuple(table.add(storage.nbytes) for storage in numbers),
        groups=tuple(table.add(code.groups) for code in codes),
        constants=tuple(tuple(map(table.add, code.constants)) for code in codes),
        output_shapes=tuple(tuple(map(table.add, x.shape)) for x in outputs),
        iterations={
            i: table.add(x.iterations) for i, x in enumerate(codes) if x.iterations is not None
        },
        operations={i: table.add(x.operations) for i, x in enumerate(codes) if hint(x.operations)},
    )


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
