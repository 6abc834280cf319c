"""What a kernel computes for one element: inlined nodes, resolved to loads and scalar functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import INT32, DType, is_float, is_integer
from onnx2gpu.graph.movement import Concat, Iota, Lookup, Pad, Position, View, replaced
from onnx2gpu.graph.movement import flatten_position as flatten
from onnx2gpu.graph.quantized import Dequantize
from onnx2gpu.graph.sizes import Size, Variable, hint, never_negative, same, variables_of
from onnx2gpu.graph.tensor import Constant, Elementwise, Sizes, Tensor, elements
from onnx2gpu.planner.positions import (
    LANE,
    Mask,
    below,
    broadcast_source,
    conditions,
    start_of_vector,
    varies,
)
from onnx2gpu.planner.storage import SlicedLayout, Storage

MAX_TABLE = 8


@dataclass(frozen=True, eq=False)
class Value:
    dtype: DType

    @property
    def operands(self) -> tuple["Value", ...]:
        return ()

    @property
    def positions(self) -> tuple[Size, ...]:
        return ()

    @cached_property
    def varies(self) -> bool:
        """Whether it differs between the lanes of a vector."""
        return any(x.varies for x in self.operands) or any(map(varies, self.positions))


@dataclass(frozen=True, eq=False)
class Number(Value):
    """A literal, or a formula that the host evaluates."""

    number: Any


@dataclass(frozen=True, eq=False)
class Index(Value):
    position: Size

    @property
    def positions(self) -> tuple[Size, ...]:
        return (self.position,)


@dataclass(frozen=True, eq=False)
class Provided(Value):
    """An array with an element for each lane that the template holds, such as a finished sum."""

    name: str
    varies: bool = True


@dataclass(frozen=True, eq=False)
class Load(Value):
    """Zero where the mask fails."""

    storage: Storage
    address: Size
    mask: Mask

    @property
    def positions(self) -> tuple[Size, ...]:
        return self.address, *self.mask


@dataclass(frozen=True, eq=False)
class Apply(Value):
    function: str
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Select(Value):
    mask: Mask
    inside: Value
    outside: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inside, self.outside

    @property
    def positions(self) -> tuple[Size, ...]:
        return self.mask


@dataclass(frozen=True, eq=False)
class Checked(Value):
    """An index from data, made safe. Where the mask holds, one out of range is reported."""

    index: Value
    limit: Size
    mask: Mask

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.index,)

    @property
    def positions(self) -> tuple[Size, ...]:
        return self.mask


def select(mask: Mask, inside: Value, outside: Value) -> Value:
    if not mask or (isinstance(inside, Load) and is_zero(outside) and _implies(inside, mask)):
        return inside
    return Select(inside.dtype, mask, inside, outside)


def _implies(load: Load, mask: Mask) -> bool:
    return all(any(same(wanted, held) for held in load.mask) for wanted in mask)


def is_zero(value: Value) -> bool:
    return isinstance(value, Number) and same(value.number, 0)


def _applied(dtype: DType, function: str, arguments: tuple[Value, ...]) -> Value:
    """GELU's `erf(x) + 1` needs no care near zero, which is a third of `erf`."""
    for erf, other in (arguments, arguments[::-1]) if function == "add" else ():
        is_one = isinstance(other, Number) and same(other.number, 1)
        if is_one and isinstance(erf, Apply) and erf.function == "erf":
            return Apply(dtype, "erf_plus_one", erf.arguments)
    return Apply(dtype, function, _unfoldable(function, arguments))


def _unfoldable(function: str, arguments: tuple[Value, ...]) -> tuple[Value, ...]:
    """Some drivers take `x - x` and `x * 0` for zero whatever they are told, even for NaN."""

    def hidden(x: Value) -> Value:
        return Apply(x.dtype, "hidden", (x,)) if is_float(x.dtype) else x

    if function in ("add", "sub") and _unsigned(arguments[0]) is _unsigned(arguments[1]):
        return arguments[0], hidden(arguments[1])
    if function in ("mul", "div"):
        return tuple(hidden(x) if _may_be_literal_zero(x) else x for x in arguments)
    return arguments


def _unsigned(value: Value) -> Value:
    return value.arguments[0] if isinstance(value, Apply) and value.function == "neg" else value


def _may_be_literal_zero(value: Value) -> bool:
    if isinstance(value, Select):
        return any(map(_may_be_literal_zero, value.operands))
    return is_zero(value)


def loads(value: Value) -> Iterator[Load]:
    return (x for x in _sources(value) if isinstance(x, Load))


def depends_on(value: Value, name: str) -> bool:
    """Whether it changes with the variable of this name."""
    return any(
        v.name == name for x in _sources(value) for p in x.positions for v in variables_of(p)
    )


def _sources(value: Value) -> Iterator[Value]:
    """The value and all that it is computed from."""
    seen, pending = {value}, [value]
    while pending:
        yield (value := pending.pop())
        sources = {v.name: v.source for p in value.positions for v in variables_of(p) if v.source}
        for x in (*value.operands, *(sources[name] for name in sorted(sources))):
            if x not in seen:
                seen.add(x)
                pending.append(x)


def chunk_index(storage: Storage, address: Size, lane: Size, lanes: int) -> Size | None:
    """If the lanes are an aligned vector, where it starts, counted in single instructions."""
    start = start_of_vector(address, lane)
    if start is None or storage.dtype.itemsize > 4:
        return None
    chunk = storage.chunk(lanes)
    return start // chunk if same(start % chunk, 0) else None


def is_gather(load: Load, lane: Size, lanes: int) -> bool:
    return varies(load.address) and chunk_index(load.storage, load.address, lane, lanes) is None


@dataclass
class Evaluator:
    """Resolves the nodes of one kernel."""

    storage_of: Callable[[Tensor], Storage | None]
    provided: dict[Tensor, Value] = field(default_factory=dict)
    """The anchors' results."""
    located: dict[Tensor, Position] = field(default_factory=dict)
    """For the views of an epilogue, the position in their input, which is known already."""
    _memo: dict[tuple[Tensor, Position, Mask], Value] = field(default_factory=dict)
    _lookups: int = 0

    def value(self, node: Tensor, position: Position, mask: Mask = ()) -> Value:
        """The element at a position. Nothing is read where the mask fails."""
        key = node, position, mask
        if key not in self._memo:
            self._memo[key] = self._resolve(node, position, mask)
        return self._memo[key]

    def masked(self, node: Tensor, position: Position, mask: Mask, fill: float) -> Value:
        return select(mask, self.value(node, position, mask), Number(node.dtype, fill))

    def positions_of(self, node: Tensor) -> list[Position]:
        """Where a node has been evaluated so far."""
        return [position for x, position, _ in self._memo if x is node]

    def _resolve(self, node: Tensor, position: Position, mask: Mask) -> Value:
        if node in self.provided:
            return self.provided[node]
        if not _is_table_by_lane(node, position) and (storage := self.storage_of(node)):
            if isinstance(storage.layout, SlicedLayout) and storage.layout.limbs > 1:
                return _sum_of_limbs(node.dtype, storage, position, mask)
            address = storage.address(position)
            return Load(node.dtype, storage, address, _bearing_on(address, mask))
        match node:
            case Elementwise():
                arguments = tuple(self._broadcast(x, node, position, mask) for x in node.inputs)
                if node.function == "copy":
                    return arguments[0]
                return _applied(node.dtype, node.function, arguments)
            case View():
                source = self.located[node] if node in self.located else node.locate(position)
                return self.value(node.inputs[0], source, mask)
            case Packed():
                return self.value(node.inputs[0], position, mask)
            case Pad():
                return self._padded(node, position, mask)
            case Concat():
                return self._joined(node, position, mask)
            case Lookup():
                return self._looked_up(node, position, mask)
            case Dequantize():
                return self._dequantized(node, position, mask)
            case Iota():
                return Index(node.dtype, position[0])
            case Constant() | Sizes():
                numbers = [Number(node.dtype, number) for number in elements(node).flat]
                return _chosen(flatten(position, node.shape), numbers)
        raise AssertionError(f"{type(node).__name__} cannot be inlined")

    def _broadcast(self, x: Tensor, user: Tensor, position: Position, mask: Mask) -> Value:
        return self.value(x, broadcast_source(position, user.shape, x.shape), mask)

    def _padded(self, node: Pad, position: Position, mask: Mask) -> Value:
        x, fill = node.inputs
        source = tuple(c - before for c, before in zip(position, node.before, strict=True))
        inside: Mask = ()
        for c, before, length, padded in zip(source, node.before, x.shape, node.shape, strict=True):
            inside += () if never_negative(-before) else conditions(c)
            inside += () if never_negative(before + length - padded) else below(c, length)
        return select(inside, self.value(x, source, mask + inside), self.value(fill, ()))

    def _joined(self, node: Concat, position: Position, mask: Mask) -> Value:
        first, second = node.inputs
        rest = position[node.axis] - first.shape[node.axis]
        shifted = replaced(position, node.axis, rest)
        in_first, in_second = conditions(-rest - 1), conditions(rest)
        if not in_first:
            return self.value(first, position, mask)
        if not in_second:
            return self.value(second, shifted, mask)
        return Select(
            node.dtype,
            in_first,
            self.value(first, position, mask + in_first),
            self.value(second, shifted, mask + in_second),
        )

    def _dequantized(self, node: Dequantize, position: Position, mask: Mask) -> Value:
        (words, scales, zeros), (row, k) = node.inputs, position
        word = self.value(words, (row, k // node.codes_per_word), mask)
        number = Index(INT32, k % node.codes_per_word)
        code = Apply(node.dtype, "code", (word, number, Number(INT32, node.bits)))
        scale, zero = (
            self.value(x, (row, k // node.block)[: x.rank], mask) for x in (scales, zeros)
        )
        return Apply(node.dtype, "mul", (Apply(node.dtype, "sub", (code, zero)), scale))

    def _looked_up(self, node: Lookup, position: Position, mask: Mask) -> Value:
        x = node.inputs[0]
        source: list[Size] = []
        for coordinate, length in zip(node.coordinates, x.shape, strict=True):
            if isinstance(coordinate, int):
                source.append(position[coordinate])
                continue
            index = self._broadcast(coordinate, node, position, mask)
            checked = Checked(INT32, index, length, mask)
            self._lookups += 1
            source.append(Variable(f"index{self._lookups}", length, checked).expr)
        return self.value(x, tuple(source), mask)


def _sum_of_limbs(dtype: DType, storage: Storage, position: Position, mask: Mask) -> Value:
    assert isinstance(storage.layout, SlicedLayout)
    addresses = (storage.layout.address(position, storage.shape, limb) for limb in range(2))
    limbs = (Load(storage.dtype, storage, x, _bearing_on(x, mask)) for x in addresses)
    return Apply(dtype, "limbs", tuple(limbs))


def is_table(node: Tensor) -> bool:
    """A few integers, such as the shifts that unpack codes, which may become literals."""
    return isinstance(node, Constant) and is_integer(node.dtype) and hint(node.size) <= MAX_TABLE


def _is_table_by_lane(node: Tensor, position: Position) -> bool:
    return is_table(node) and {v.name for c in position for v in variables_of(c)} == {LANE}


def _bearing_on(address: Size, mask: Mask) -> Mask:
    """Leave out conditions on other variables, so that one load of a bias serves many rows."""
    used = variables_of(address)
    return tuple(c for c in mask if not variables_of(c) or variables_of(c) & used)


def _chosen(index: Size, numbers: list[Number]) -> Value:
    if len(numbers) == 1:
        return numbers[0]
    half = len(numbers) // 2
    first, second = _chosen(index, numbers[:half]), _chosen(index - half, numbers[half:])
    return select(below(index, half), first, second)
