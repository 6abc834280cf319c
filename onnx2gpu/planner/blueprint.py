"""The planner's entry point: a plan, and the formulas that give its extents for any shape."""

from collections.abc import Mapping, Sequence
from itertools import islice

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.sizes import Size, ceil_div, hint
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.arena import arrange
from onnx2gpu.planner.conversions import place_conversion
from onnx2gpu.planner.fusion import fuse
from onnx2gpu.planner.job import Context
from onnx2gpu.planner.kernel import Kernel
from onnx2gpu.planner.kernels import build, may_postpone
from onnx2gpu.planner.lookups import within_bindings
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.packing import Storage
from onnx2gpu.planner.schedule import stages
from onnx2gpu_runtime.plan import Binding, Buffer, Dispatch, Extents, Plan, Role


class Blueprint:
    """`outputs` are neither empty nor inputs; each has the role that it leaves the plan in."""

    def __init__(self, outputs: Mapping[Tensor, Role], options: Options) -> None:
        outputs = within_bindings(outputs, options.capabilities.max_bindings)
        context = _build_kernels(outputs, options)
        staged = stages(context.kernels)
        self.kernels: list[Kernel] = [kernel for stage in staged for kernel in stage]
        self._capabilities = capabilities = options.capabilities

        used = (access.storage for kernel in self.kernels for access in kernel.accesses)
        numbers = {storage: number for number, storage in enumerate(dict.fromkeys(used))}
        self.storages = list(numbers)
        self.inputs = [
            x
            for x in context.fusion.order
            if isinstance(x, Input) and context.storages[x] in numbers
        ]
        """In the order that the plan takes them."""
        self.plan = Plan(
            buffers=tuple(Buffer(s.role, s.dtype, s.weight) for s in numbers),
            dispatches=tuple(
                _dispatch(kernel, numbers, barrier=kernel is stage[0] and stage is not staged[0])
                for stage in staged
                for kernel in stage
            ),
            inputs=tuple(numbers[context.storages[x]] for x in self.inputs),
            outputs=tuple(numbers[context.storages[x]] for x in outputs),
            part_bytes=capabilities.max_binding_bytes,
        )
        self.lifetimes = _lifetimes(staged, numbers)
        today = [hint(storage.nbytes) for storage in numbers]
        self._arena = arrange(self.lifetimes, today, capabilities.alignment)
        self._ranks = [x.rank for x in outputs]
        self._turns = {i: k.turns for i, k in enumerate(self.kernels) if k.turns is not None}
        self._operations = {
            i: k.operations for i, k in enumerate(self.kernels) if hint(k.operations)
        }
        self.sizes: list[Size] = [
            *(storage.nbytes for storage in numbers),
            *(kernel.groups for kernel in self.kernels),
            *(constant for kernel in self.kernels for constant in kernel.constants),
            *(length for x in outputs for length in x.shape),
            *self._turns.values(),
            *self._operations.values(),
        ]
        """What `extents` needs the values of."""

    def extents(self, values: Sequence[int]) -> Extents:
        rest = iter(values)
        nbytes = list(islice(rest, len(self.storages)))
        groups = [self._grid(count) for count in islice(rest, len(self.kernels))]
        constants = [list(islice(rest, len(kernel.constants))) for kernel in self.kernels]
        shapes = [tuple(islice(rest, rank)) for rank in self._ranks]
        turns = dict(zip(self._turns, rest, strict=False))
        operations = dict(zip(self._operations, rest, strict=False))
        offsets = self._arena.offsets(nbytes)
        return Extents(nbytes, *offsets, groups, constants, shapes, turns, operations)

    def _grid(self, count: int) -> tuple[int, int]:
        if count <= self._capabilities.max_groups:
            return count, 1
        rows = ceil_div(count, self._capabilities.max_groups)
        return ceil_div(count, rows), rows


def _build_kernels(outputs: Mapping[Tensor, Role], options: Options) -> Context:
    context = Context(fuse(list(outputs), options), options, outputs)
    for node in context.fusion.order:
        if isinstance(node, Input):
            context.storages[node] = Storage(Role.INPUT, node.dtype, node.shape)
        elif node in context.fusion.stored:
            if not may_postpone(context, node):
                build(context, node)
        elif isinstance(node, Packed):
            place_conversion(context, node)
    return context


def _dispatch(kernel: Kernel, numbers: Mapping[Storage, int], barrier: bool) -> Dispatch:
    bindings = tuple(
        Binding(numbers[access.storage], access.reads, access.writes, part)
        for access in kernel.accesses
        for part in range(access.parts)
    )
    return Dispatch(kernel.shader, bindings, barrier, kernel.family, kernel.nodes)


def _lifetimes(
    staged: Sequence[Sequence[Kernel]], numbers: Mapping[Storage, int]
) -> dict[int, range]:
    lifetimes: dict[int, range] = {}
    for stage, kernels in enumerate(staged):
        for access in (access for kernel in kernels for access in kernel.accesses):
            if access.storage.role is Role.SCRATCH:
                number = numbers[access.storage]
                first = lifetimes[number].start if number in lifetimes else stage
                lifetimes[number] = range(first, stage + 1)
    return lifetimes
