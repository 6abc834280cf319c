"""What the planner hands to code generation: one frozen specification for each kernel."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, DType, is_short_float
from onnx2gpu.graph.moments import Moments
from onnx2gpu.graph.sizes import Shape, Size, hint, same
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.fusion.partition import INLINE
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import Chain, steps_by_one, variable
from onnx2gpu.planner.precision import deciding_nodes
from onnx2gpu.planner.storage import PLAIN, Layout, Storage, activation_layout
from onnx2gpu.planner.values import Evaluator, Value, is_table, loads
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.errors import UnsupportedError
from onnx2gpu_runtime.plan import Role

BINDINGS_PER_OPERAND, SPARE_BINDINGS_TO_SPLIT = 2, 16
"""Both allow for tensors that are too long for one binding."""

Result = TypeVar("Result")
AnyKernel = TypeVar("AnyKernel", bound="Kernel")


class Placement(NamedTuple):
    """How a kernel stores its result."""

    dtype: DType
    layout: Layout


class Partials(NamedTuple):
    """The moments that a product takes of what it stores, for each tile (see `moments.py`)."""

    storage: Storage
    span: int
    """How many neighbouring columns each covers."""
    row: Size | None = None
    """If they are of rows and not of columns, where those of an item's row go."""


@dataclass(frozen=True)
class Choice:
    """The tiles that would compute a kernel, best first by the cost model."""

    key: str
    problem: Any
    candidates: Sequence[Any]
    taken: Any


@dataclass(frozen=True, eq=False)
class Kernel:
    """The nodes that are fused to compute one stored tensor, and where their operands lie."""

    family: str
    body: tuple[Tensor, ...]
    """What it computes, inputs first. The last is the result."""
    operands: Mapping[Tensor, Storage]
    chain: Chain
    """The views in its epilogue, from the anchor on."""
    options: Options
    role: Role
    """Of the result, as are the next two."""
    may_halve: bool
    wanted_axis: int | None
    """The axis along which a product or a window will read it."""
    engine: Engine | None
    """What multiplies its tiles, if it has any."""

    @property
    def result(self) -> Tensor:
        return self.body[-1]

    @property
    def capabilities(self) -> Capabilities:
        return self.options.capabilities

    @property
    def anchors(self) -> list[Tensor]:
        return anchors_of(self.body)

    @property
    def terms_shape(self) -> Shape:
        """Of what its first reduction reads, which is less if it is given partial sums."""
        terms = self.anchors[0].inputs[0]
        return self.operands.get(terms, terms).shape

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        """The names of the model's nodes."""
        return nodes_of(self.body)

    @cached_property
    def form(self) -> Hashable:
        """Equal for kernels that differ only in which buffers they use, as those of equal layers
        do. Whatever is decided or written for one serves the others."""
        storages = list(self.operands.values())
        numbers = {x: number for number, x in enumerate((*self.operands, *self.body))}
        operands = tuple(
            (storages.index(storage), storage.form, x.form if is_table(x) else x.dtype, x.is_fixed)
            for x, storage in self.operands.items()
        )
        body = tuple((x.form, *map(numbers.__getitem__, x.inputs)) for x in self.body)
        precision = self.may_halve, self.in_half(FLOAT16), self.engine
        return self.family, operands, body, len(self.chain), self.role, self.wanted_axis, precision

    def in_half(self, dtype: DType) -> bool:
        return self.options.in_half(dtype, deciding_nodes(self.body))

    @property
    def reads_half(self) -> bool:
        """Half precision starts at products and spreads to where it saves as much traffic."""
        size, storages = hint(self.result.size), self.operands.values()
        halves = (x for x in storages if x.dtype == FLOAT16 and x.role is not Role.WEIGHT)
        return any(hint(x.nbytes) <= 4 * size * FLOAT16.itemsize for x in halves)

    def stored_type(self, half: bool) -> DType:
        dtype = self.result.dtype
        if self.role is not Role.SCRATCH:
            return dtype
        if half and self.may_halve:
            return FLOAT16
        return FLOAT32 if is_short_float(dtype) else dtype

    def placement(self, half: bool = False, axis: int | None = None, lanes: int = 1) -> Placement:
        """In vectors along an axis. Results that leave the plan are always plain."""
        dtype = self.stored_type(half)
        if self.role is not Role.SCRATCH or axis is None:
            return Placement(dtype, PLAIN)
        return Placement(dtype, activation_layout(self.result.shape, axis, lanes, dtype))

    def stored_in(self, storage: Storage) -> "KernelSpec":
        return KernelSpec(**{x.name: getattr(self, x.name) for x in fields(self)}, storage=storage)

    def evaluator(self, provided: Mapping[Tensor, Value] | None = None) -> Evaluator:
        return Evaluator(self.operands.get, dict(provided or {}))

    def contiguous_axis(self, x: Tensor) -> int:
        """The axis of `x` along which most of what it reads is contiguous."""
        position = tuple(variable(f"axis{i}", length) for i, length in enumerate(x.shape))
        votes = [0] * x.rank
        for load in loads(self.evaluator().value(x, position)):
            for axis, coordinate in enumerate(position):
                if not isinstance(coordinate, int) and steps_by_one(load.address, coordinate):
                    votes[axis] += hint(load.storage.nbytes)
        longer = [axis for axis in range(x.rank) if not same(x.shape[axis], 1)]
        return max(longer, key=lambda axis: (votes[axis], axis), default=x.rank - 1)

    @property
    def can_split(self) -> bool:
        """Whether several workgroups may share one sum, which takes two more bindings."""
        return self.capabilities.memory_model and self.has_spare_bindings

    @property
    def has_spare_bindings(self) -> bool:
        spare = self.capabilities.max_bindings - BINDINGS_PER_OPERAND * len(self.operands)
        return spare >= SPARE_BINDINGS_TO_SPLIT


@dataclass(frozen=True, eq=False)
class KernelSpec(Kernel):
    """A kernel with all that was decided for it."""

    storage: Storage
    """Of the result."""
    producers: tuple["KernelSpec", ...] = ()
    """The kernels that a fusion rule merged into this one."""
    siblings: int = 1
    """How many kernels of its kind and size read the same input, and so run side by side."""
    choice: Choice | None = None
    reach: Storage | None = None
    """Where it also notes how far its results reach from zero (see `rules/reach.py`)."""
    sums: "KernelSpec | None" = None
    """Sums over its result, of which each workgroup stores a share (`rules/partial_sums.py`)."""
    partials: Partials | None = None
    joins: tuple[Moments, ...] = ()
    """The operands of which it is given partial moments, to join for its own rows."""

    @property
    def tile(self) -> Any:
        assert self.choice, "the tiling pass has not run"
        return self.choice.taken

    @property
    def merged(self) -> list["KernelSpec"]:
        """The other kernels whose work it does."""
        return [*self.producers, *filter(None, [self.sums])]

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        merged = {x for kernel in self.merged for x in kernel.body}
        return nodes_of(sorted({*merged, *self.body}, key=lambda x: x.serial))

    @cached_property
    def form(self) -> Hashable:
        storages = self.storages
        aliases = tuple(map(storages.index, storages)) if self.merged else ()
        merged = tuple(kernel.form for kernel in self.merged)
        partials = self.partials and (self.partials.storage.form, *self.partials[1:])
        extras = bool(self.reach), partials
        return super().form, self.storage.form, merged, aliases, self.siblings, extras

    @property
    def bound_operands(self) -> list[tuple[Tensor, Storage]]:
        """What it reads from buffers, with what it reads for results that it keeps to itself."""
        kernels = self, *(x for x in self.merged if x.role is Role.SHARED or x is self.sums)
        operands = (item for kernel in kernels for item in kernel.operands.items())
        return [x for x in operands if x[1].role is not Role.SHARED and x[1] is not self.storage]

    @property
    def storages(self) -> list[Storage]:
        """All that it names, in an order that kernels of the same form share."""
        inherited = (x for kernel in self.merged for x in kernel.storages)
        partials = self.partials.storage if self.partials else None
        extras = filter(None, [self.reach, partials])
        return [*self.operands.values(), self.storage, *inherited, *extras]


def anchors_of(body: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in body if not isinstance(x, INLINE)]


def nodes_of(body: Sequence[Tensor]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.origin for x in body if x.inputs or x is body[-1]))


def once_per_form(function: Callable[[AnyKernel], Result]) -> Callable[[AnyKernel], Result]:
    """Remember a function's results for as long as the returned function lives."""
    known: dict[Hashable, list[Result]] = {}

    def remembering(kernel: AnyKernel) -> Result:
        if not (results := known.setdefault(kernel.form, [])):
            with _naming(kernel):
                results.append(function(kernel))
        return results[0]

    return remembering


@contextmanager
def _naming(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"node {', '.join(map(repr, kernel.nodes))}: {error}") from None
