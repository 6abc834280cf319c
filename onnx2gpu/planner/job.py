"""What a kernel family works with: one tensor to compute, and where the others lie."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, INT32, DType, is_short_float
from onnx2gpu.graph.movement import Position
from onnx2gpu.graph.sizes import Size, hint, same
from onnx2gpu.graph.tensor import Constant, Tensor, ancestry
from onnx2gpu.planner.fusion import INLINE, Fusion
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.glsl.source import Source
from onnx2gpu.planner.kernel import Choice, Kernel
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.packing import (
    PLAIN,
    Layout,
    Storage,
    activation_layout,
    lanes_for,
    vector_layout,
    weight_storage,
)
from onnx2gpu.planner.positions import Guard, below, follow, steps_by_one, variable, vector_axis
from onnx2gpu.planner.values import Evaluator, Value, loads
from onnx2gpu_runtime.plan import Role, Shader

Config = TypeVar("Config")


class BetterApart(Exception):
    """A kernel declines to compute what was postponed for it."""


class Context:
    """The state of planning: where each stored tensor lies, and the kernels so far."""

    def __init__(self, fusion: Fusion, options: Options, roles: Mapping[Tensor, Role]) -> None:
        self.fusion, self.options, self.roles = fusion, options, roles
        self.storages: dict[Tensor, Storage] = {}
        self.kernels: list[Kernel] = []

    def storage_of(self, x: Tensor) -> Storage | None:
        """Where a tensor lies, or None if it is computed by whoever reads it."""
        if x not in self.storages and not same(x.size, 1):
            if isinstance(x, Constant):
                self.storages[x] = weight_storage(x, x.dtype, PLAIN, x.origin)
            elif isinstance(x, Packed) and isinstance(weights := x.inputs[0], Constant):
                dtype = FLOAT16 if self.options.in_half(x.dtype, [x.origin]) else x.dtype
                layout = vector_layout(x.shape, x.axis, 8)
                self.storages[x] = weight_storage(weights, dtype, layout, x.origin)
        return self.storages.get(x)

    def contiguous_axis(self, x: Tensor) -> int:
        """The axis of `x` along which most of what it reads is contiguous."""
        position = tuple(variable(f"axis{i}", length) for i, length in enumerate(x.shape))
        votes = [0] * x.rank
        for load in loads(Evaluator(self.storage_of).value(x, position)):
            for axis, coordinate in enumerate(position):
                if not isinstance(coordinate, int) and steps_by_one(load.address, coordinate):
                    votes[axis] += hint(load.storage.nbytes)
        longer = [axis for axis in range(x.rank) if not same(x.shape[axis], 1)]
        return max(longer, key=lambda axis: (votes[axis], axis), default=x.rank - 1)


class Job:
    """Computing one stored tensor."""

    def __init__(self, context: Context, result: Tensor) -> None:
        self.context, self.result = context, result
        self.capabilities = context.options.capabilities
        ancestors = ancestry([result], lambda x: context.storage_of(x) is not None)
        self.operands = [context.storages[x] for x in ancestors if x in context.storages]
        inlined = [x for x in ancestors if x not in context.storages]
        self.anchors = [x for x in inlined if not isinstance(x, INLINE)]
        self.postponed = [x for x in inlined if x in context.fusion.stored and x is not result]
        """What this kernel must compute too, unless it is stored first."""
        self.nodes = tuple(dict.fromkeys(x.origin for x in inlined if x.inputs or x is result))
        self.role = context.roles.get(result, Role.SCRATCH)
        self.source = Source(self.capabilities)
        self._choice: Choice | None = None

    def in_half(self, dtype: DType) -> bool:
        return self.context.options.in_half(dtype, self.nodes)

    @property
    def reads_half(self) -> bool:
        """Half precision starts at products and spreads from there to what is as large.

        Statistics, positions and masks thus stay in float32.
        """
        size = hint(self.result.size)
        halves = (x for x in self.operands if x.dtype == FLOAT16 and x.role is not Role.WEIGHT)
        return any(hint(x.nbytes) <= 4 * size * FLOAT16.itemsize for x in halves)

    def stored_type(self, half: bool) -> DType:
        dtype = self.result.dtype
        if self.result in self.context.roles:
            return dtype
        can_report = len(self.operands) + 2 <= self.capabilities.max_bindings
        is_position = self.result in self.context.fusion.positions
        if half and can_report and not is_position and self.in_half(dtype):
            return FLOAT16
        return FLOAT32 if is_short_float(dtype) else dtype

    def allocate(self, half: bool = False, axis: int | None = None, lanes: int = 1) -> Storage:
        """Give the result its buffer. Results that leave the plan are always plain."""
        role, dtype = self.role, self.stored_type(half)
        layout: Layout = PLAIN
        if role is Role.SCRATCH and axis is not None:
            layout = activation_layout(self.result.shape, axis, lanes, dtype)
        storage = Storage(role, dtype, self.result.shape, layout)
        self.storage = storage
        return storage

    def evaluator(self, provided: Mapping[Tensor, Value] | None = None) -> Evaluator:
        return Evaluator(self.context.storage_of, dict(provided or {}))

    def write_epilogue(
        self,
        function: Function,
        provided: Mapping[Tensor, Value],
        position: Position,
        half: bool,
        guard: Guard = (),
        overhang: Guard = (),
    ) -> Size:
        """Finish `function` as the store of the result, from the anchors' values at a position.

        `overhang` excludes the lanes past the end of the axis that they run along.
        Returns the address that is written.
        """
        chain = self.context.fusion.chains.get(self.result, ())
        positions, survives = follow(chain, position)
        evaluator = self.evaluator(provided)
        evaluator.located.update(zip(chain, positions, strict=False))
        target, lane = positions[-1], function.lane
        axis = vector_axis(target, lane)
        storage = self.allocate(half, axis, max(function.lanes, lanes_for(self.stored_type(half))))
        guard += survives
        value = evaluator.value(self.result, target, guard + overhang)
        in_padding = (
            axis is not None
            and storage.layout.lanes >= function.lanes
            and all(map(same, overhang, below(target[axis], storage.shape[axis]) or [-1]))
        )
        if not in_padding:
            guard, overhang = guard + overhang, ()
        address = storage.address(target)
        function.stores(value, storage, address, guard, overhang)
        return address

    def hand_over(self, partials: Storage, counters: Size) -> dict[str, int]:
        """Bind what lets several workgroups share one result (see `last_arrival.glsl`)."""
        return {
            "partials": self.source.share(partials),
            "counters": self.source.share(Storage(Role.COUNTERS, INT32, (counters,))),
        }

    @property
    def can_hand_over(self) -> bool:
        generous = 2 * len(self.operands) + 16
        return self.capabilities.memory_model and self.capabilities.max_bindings >= generous

    def choose(self, problem: object, candidates: Sequence[Config]) -> Config:
        """Take the tuned candidate if there is one, and else the first."""
        key = digest(problem)
        wanted = self.context.options.tuned.get(key)
        taken = candidates[0]
        if wanted:
            taken = next((option for option in candidates if repr(option) == wanted), taken)
        self._choice = Choice(key, problem, candidates, taken)
        return taken

    def emit(
        self,
        family: str,
        groups: Size,
        threads: int,
        subgroup: int | None = None,
        operations: Size = 0,
        turns: Size | None = None,
        **parameters: Any,
    ) -> None:
        """Render the family's template as the next dispatch, and start an empty source.

        With `turns`, the dispatch runs that often, and the shader's `turn` counts them.
        """
        source, self.source = self.source, Source(self.capabilities)
        text = source.render(
            f"{family}.comp",
            groups,
            turns is not None,
            threads=threads,
            subgroup=subgroup,
            **parameters,
        )
        shader = Shader(text, source.bindings, subgroup)
        accesses = [access for access in source.accesses.values() if access.parts]
        constants = list(source.constants)
        self.context.kernels.append(
            Kernel(
                family,
                self.nodes,
                shader,
                accesses,
                groups,
                constants,
                operations,
                self._choice,
                turns,
            )
        )

    def finish(self) -> None:
        """Let later jobs read the result."""
        self.context.storages[self.result] = self.storage
