"""The node type, the leaves of a graph, and elementwise arithmetic.

Nodes are built through functions, which fold what is known on the host instead of making one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from onnx2gpu.graph import scalars
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    DType,
    highest,
    is_float,
    is_integer,
    is_short_float,
    lowest,
)
from onnx2gpu.graph.folding import OPERATIONS, Recipe
from onnx2gpu.graph.sizes import Expr, Shape, Size, hint, product, same, same_shape
from onnx2gpu.limits import MAX_FOLDED_BYTES, MAX_FOLDED_STEPS
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array

Operand: TypeAlias = "Tensor | Size | float"

SMALL = 4096
"""Constants of up to this many elements are computed at once, and larger ones on upload."""
MAX_SIZES = 64
"""The most elements of a tensor that holds formulas."""
MAX_SPREAD = 8
"""Broadcasting a formula gives no more formulas than this."""

origin: ContextVar[str] = ContextVar("origin", default="")
"""The name of the model's node that new tensors belong to."""
_serials = itertools.count()
_COMMON_FIELDS = {"shape", "dtype", "inputs", "origin", "serial", "is_fixed", "size", "form"}


class Tensor:
    """A node of the graph. `==` is identity; `equal` compares elements."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the methods below

    def __init__(self, shape: Iterable[Size], dtype: DType, *inputs: Tensor) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype, self.inputs, self.origin = dtype, inputs, origin.get()
        self.serial = next(_serials)
        """Greater than that of every input."""
        self.is_fixed: bool = bool(inputs) and all(x.is_fixed for x in inputs)
        """Whether it derives from constants alone."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_empty(self) -> bool:
        return same(self.size, 0)

    @property
    def attributes(self) -> Mapping[str, Any]:
        """What sets it apart from other nodes of its class, besides its shape, type and inputs."""
        return {name: value for name, value in vars(self).items() if name not in _COMMON_FIELDS}

    @cached_property
    def form(self) -> Hashable:
        """Nodes of equal form compute the same function of their inputs."""
        return type(self), self.shape, self.dtype, *map(_hashable, self.attributes.values())

    def with_inputs(self, inputs: Sequence[Tensor]) -> Self:
        """The same node of other tensors, which hold the same values as its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.inputs, twin.serial = tuple(inputs), next(_serials)
        return twin

    def resized(self, shape: Shape, inputs: Sequence[Tensor]) -> Self:
        """The same node of inputs that are parts of its own."""
        twin = self.with_inputs(inputs)
        twin.shape = shape
        for cached in ("size", "form"):
            vars(twin).pop(cached, None)
        return twin

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> Tensor:
        """Integers are rounded towards zero."""
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply("div", other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return apply("mod", self, other)

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __and__(self, other: Operand) -> Tensor:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply("xor", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return apply("less_equal", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value until it is read on the host")


class Input(Tensor):
    """An array that each call supplies."""


class Constant(Tensor):
    """A known array. A large one is loaded anew each time, so that no copy stays in memory."""

    def __init__(self, recipe: Recipe, steps: int = 0) -> None:
        super().__init__(recipe.shape, recipe.dtype)
        self.recipe, self.is_fixed = recipe, True
        self.steps = steps
        """How many operations loading it takes."""

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {"key": self.key}

    @property
    def key(self) -> str:
        return self.recipe.key

    def load(self) -> Array:
        return self.recipe.load()


class Sizes(Tensor):
    """A small tensor that the host computes for each call, such as a shape."""

    def __init__(self, elements: Array, dtype: DType) -> None:
        super().__init__(elements.shape, dtype)
        self.elements = elements
        """An object array of numbers and at least one `Expr`."""


class Elementwise(Tensor):
    """A function from `scalars`. Its inputs are broadcast along their axes of fixed length 1."""

    def __init__(self, function: str, shape: Shape, dtype: DType, *inputs: Tensor) -> None:
        super().__init__(shape, dtype, *inputs)
        self.function = function


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, np.ndarray):
        return _hashable(value.tolist())
    return _hashable(tuple(vars(value).values())) if is_dataclass(value) else value


def ancestry(
    tensors: Iterable[Tensor], is_leaf: Callable[[Tensor], bool] = lambda _: False
) -> list[Tensor]:
    """The tensors and all that they derive from, inputs first, stopping at leaves."""
    found = set(tensors)
    pending = list(found)
    while pending:
        for x in pending.pop().inputs:
            if x not in found:
                found.add(x)
                if not is_leaf(x):
                    pending.append(x)
    return sorted(found, key=lambda x: x.serial)


def constant(values: Any, dtype: DType | None = None) -> Tensor:
    """Make a tensor of an array, or of (nested lists of) numbers and sizes."""
    if dtype is None:
        dtype = values.dtype if isinstance(values, np.ndarray | np.generic) else INT64
    array = np.asarray(values, None if isinstance(values, np.ndarray) else object)
    if array.dtype == object and any(isinstance(element, Expr) for element in array.flat):
        return Sizes(array, dtype)
    if array.dtype == object and is_integer(dtype):
        low, high = lowest(dtype), highest(dtype)
        for number in array.flat:
            if not low - 1 < number < high + 1:
                raise ModelError(f"{dtype} cannot hold the number {number}")
    with np.errstate(over="ignore"):
        data = array.astype(dtype, copy=False)
    key = digest(data.shape, dtype.name, data.tobytes())
    return Constant(Recipe(key, data.shape, dtype, "stored", (data,)))


def elements(x: Tensor) -> Array:
    """The numbers and formulas in a `Constant` or `Sizes`, as an object array."""
    if isinstance(x, Sizes):
        return x.elements
    assert isinstance(x, Constant)
    return x.load().astype(np.float64 if is_float(x.dtype) else x.dtype).astype(object)


def fold(
    operation: str,
    parameters: tuple[Any, ...],
    inputs: Sequence[Tensor],
    shape: Shape,
    dtype: DType,
    growth: int = 1,
) -> Tensor | None:
    """Apply one of `folding.OPERATIONS` to known inputs.

    Returns None if an input is unknown, or if the result would be more than `growth` times
    their size: it is cheaper to expand a constant on the device than to store the expansion.
    """
    if not all(isinstance(x, Constant | Sizes) for x in inputs):
        return None
    lengths = tuple(length for length in shape if isinstance(length, int))
    if len(lengths) < len(shape):
        return None
    size, constants = math.prod(lengths), [x for x in inputs if isinstance(x, Constant)]
    if len(constants) < len(inputs):
        if size > MAX_SIZES or any(hint(x.size) > SMALL for x in inputs):
            return None
        with np.errstate(all="ignore"):
            formulas = OPERATIONS[operation](*parameters, *map(elements, inputs))
            return constant(np.asarray(formulas, object), dtype)

    key = digest(operation, parameters, lengths, [x.key for x in constants])
    recipe = Recipe(key, lengths, dtype, operation, parameters, tuple(x.recipe for x in constants))
    if size <= SMALL:
        return Constant(Recipe(key, lengths, dtype, "stored", (recipe.load(),)))
    stored = [hint(x.size) * x.dtype.itemsize for x in inputs]
    room = min(growth * sum(stored), max(MAX_FOLDED_BYTES, *stored))
    steps = 1 + sum(x.steps for x in constants)
    if size * dtype.itemsize > room or steps > MAX_FOLDED_STEPS:
        return None
    return Constant(recipe, steps)


def dimensions(shape: Iterable[Size]) -> Shape:
    """Check a new shape. A length of zero becomes fixed, so that every formula is positive."""
    shape = tuple(shape)
    if any(hint(length) < 0 and length < 0 for length in shape):
        raise ModelError(f"the shape {list(shape)} has a negative length")
    return tuple(length if length >= 1 else int(length) for length in shape)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, length in enumerate(shape, rank - len(shape)):
            current = result[axis]
            if same(length, 1) or same(length, current):
                continue
            if same(current, 1):
                result[axis] = length
            elif hint(length) == hint(current) and length == current:
                result[axis] = length if isinstance(length, int) else current
            elif hint(current) == 1 and current == 1:
                result[axis] = length
            elif length != 1 and current != 1:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise ModelError(f"the shapes {listed} cannot be broadcast together")
    return tuple(result)


def apply(function: str, *operands: Operand, dtype: DType | None = None) -> Tensor:
    """Apply a function from `scalars`, with broadcasting. Numbers take the tensors' type."""
    typed = operands[1:] if function == "where" else operands
    types = {x.dtype for x in typed if isinstance(x, Tensor)}
    if len(types) > 1:
        raise ModelError(f"the types {' and '.join(sorted(map(str, types)))} do not match")
    common = types.pop() if types else dtype or FLOAT32
    if not scalars.is_defined(function, common):
        raise ModelError(f"{function} is not defined for {common}")
    inputs = [x if isinstance(x, Tensor) else _number(x, common) for x in operands]
    dtype = dtype or (BOOL if function in scalars.PREDICATES else common)
    return elementwise(function, broadcast_shape(*(x.shape for x in inputs)), dtype, *inputs)


def elementwise(function: str, shape: Shape, dtype: DType, *inputs: Tensor) -> Tensor:
    parameters = function, dtype, tuple(map(hint, shape))
    if formulas := [hint(x.size) for x in inputs if isinstance(x, Sizes)]:
        # A kernel takes only so many formulas, so one is not spread over a long constant.
        if hint(product(shape)) > max(*formulas, MAX_SPREAD):
            return Elementwise(function, shape, dtype, *inputs)
        types = tuple(x.dtype for x in inputs)
        folded = fold("elementwise on sizes", (*parameters, types), inputs, shape, dtype)
    else:
        folded = fold("elementwise", parameters, inputs, shape, dtype)
    return Elementwise(function, shape, dtype, *inputs) if folded is None else folded


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)


def expand(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """Broadcast `x` and `shape` together."""
    shape = broadcast_shape(x.shape, dimensions(shape))
    return x if same_shape(shape, x.shape) else elementwise("copy", shape, x.dtype, x)


def full(shape: Iterable[Size], value: Size | float, dtype: DType) -> Tensor:
    return expand(cast(_number(value, dtype), dtype), shape)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return apply("where", condition, a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return apply("equal", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """NaN if either is, as in `maximum`."""
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply("max", a, b)


def _number(value: Size | float, dtype: DType) -> Tensor:
    # Shaders compute in float32 at least, so a number in a formula need not be rounded to half.
    if is_short_float(dtype):
        dtype = FLOAT32
    return cast(constant(value), dtype) if isinstance(value, Expr) else constant(value, dtype)
