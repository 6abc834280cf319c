"""Moving data. None of this needs a dispatch: it becomes index arithmetic in a neighbour."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnx2gpu.graph.dtypes import INT64, DType, is_integer
from onnx2gpu.graph.sizes import Shape, Size, Variable, hint, is_pinned, product, same, same_shape
from onnx2gpu.graph.tensor import (
    MAX_SIZES,
    Constant,
    Elementwise,
    Operand,
    Tensor,
    constant,
    dimensions,
    elementwise,
    expand,
    fold,
    full,
)
from onnx2gpu.limits import MAX_ELEMENTS, MAX_RANK
from onnx2gpu_runtime.errors import ModelError

Position: TypeAlias = tuple[Size, ...]
Mapping: TypeAlias = Callable[[Position], Position]

_MAX_PAD_GROWTH = 16
_ANYWHERE = tuple(Variable(f"i{axis}", MAX_ELEMENTS + 1).expr for axis in range(4 * MAX_RANK))
"""A position in any tensor. Views of windows have more axes than a model's tensors may."""


class View(Tensor):
    """Each element is one of its input's."""

    def __init__(
        self, x: Tensor, shape: Shape, locate: Mapping, place: Mapping | None = None
    ) -> None:
        super().__init__(shape, x.dtype, x)
        self.locate = locate
        """From a position here to one in the input."""
        self.place = place
        """The inverse, if there is one. It may give positions outside the view."""

    @property
    def attributes(self) -> dict[str, Any]:
        """Functions cannot be compared, but the formulas that they give can."""
        return {"source": self.locate(_ANYWHERE[: self.rank]), "has_inverse": bool(self.place)}

    def of(self, x: Tensor) -> Tensor:
        """The same view of another tensor of its input's shape."""
        return View(x, self.shape, self.locate, self.place)


class Reshape(View):
    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    def of(self, x: Tensor) -> Tensor:
        return reshape(x, self.shape)


class Repeat(View):
    """Each element `count` times in a row along an axis."""

    def __init__(self, x: Tensor, axis: int, count: int) -> None:
        shape = replaced(x.shape, axis, x.shape[axis] * count)
        super().__init__(x, shape, lambda p: replaced(p, axis, p[axis] // count))
        self.axis, self.count = axis, count


class Pad(Tensor):
    """Its first input, surrounded by its second, a scalar."""

    def __init__(self, x: Tensor, fill: Tensor, before: Position, shape: Shape) -> None:
        super().__init__(shape, x.dtype, x, fill)
        self.before = before


class Concat(Tensor):
    def __init__(self, parts: Sequence[Tensor], axis: int, shape: Shape) -> None:
        super().__init__(shape, parts[0].dtype, *parts)
        self.axis = axis


class Joined(Concat):
    """Always stored, so that its readers are the same as without it."""


class Lookup(Tensor):
    """Elements of its first input, at positions that its other inputs hold."""

    def __init__(self, x: Tensor, coordinates: Sequence[Tensor | int], shape: Shape) -> None:
        super().__init__(shape, x.dtype, x, *(c for c in coordinates if isinstance(c, Tensor)))
        self._followed = [c if isinstance(c, int) else None for c in coordinates]

    @property
    def coordinates(self) -> list[Tensor | int]:
        indices = iter(self.inputs[1:])
        return [next(indices) if axis is None else axis for axis in self._followed]


class Iota(Tensor):
    """0, 1, 2 and so on."""


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def replaced(sizes: Sequence[Size], axis: int, size: Size) -> Shape:
    return tuple(size if i == axis % len(sizes) else old for i, old in enumerate(sizes))


def flatten_position(position: Sequence[Size], shape: Sequence[Size]) -> Size:
    offset: Size = 0
    for coordinate, length in zip(position, shape, strict=True):
        offset = offset * length + coordinate
    return offset


def unflatten_position(offset: Size, shape: Sequence[Size]) -> Position:
    position = []
    for length in shape[:0:-1]:
        position.append(offset % length)
        offset = offset // length
    return (0 if same(shape[0], 1) else offset, *position[::-1]) if shape else ()


def reindex(x: Tensor, shape: Iterable[Size], locate: Mapping) -> Tensor:
    """Any view. `locate` may use + - * // % and `smaller` and `larger`, and must stay inside."""
    return View(x, dimensions(shape), locate)


def reshape(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """One length may be -1."""
    # A model may ask for a length by a formula that a guard has since tied to the tensor's number.
    fixed = {length for length in x.shape if isinstance(length, int)}
    lengths = [hint(n) if hint(n) in fixed and is_pinned(n) else n for n in shape]
    if open_axes := [i for i, length in enumerate(lengths) if hint(length) == -1 and length == -1]:
        rest = product(dimensions(replaced(lengths, open_axes[0], 1)))
        lengths[open_axes[0]] = x.size // rest if rest > 0 else 0
    target = dimensions(lengths)
    if product(target) != x.size:
        raise ModelError(f"cannot reshape {list(x.shape)} to {list(target)}")
    while isinstance(x, Reshape):
        x = x.inputs[0]
    if same_shape(target, x.shape):
        return x
    folded = fold("reshape", (target,), [x], target, x.dtype)
    if folded is not None:
        return folded
    return Reshape(x, target, _regroup(target, x.shape), _regroup(x.shape, target))


def _regroup(source: Shape, target: Shape) -> Mapping:
    """Map positions between shapes, dividing only within the runs of axes that differ."""

    def convert(position: Position) -> Position:
        result: list[Size] = []
        start = 0
        for end in range(1, len(source) + 1):
            run, rest = source[start:end], target[len(result) :]
            size = product(run)
            counts = (n for n in range(len(rest) + 1) if same(product(rest[:n]), size))
            count = len(rest) if end == len(source) else next(counts, None)
            if count is not None:
                offset = flatten_position(position[start:end], run)
                result += unflatten_position(offset, rest[:count])
                start = end
        return (*result, *[0] * (len(target) - len(result)))

    return convert


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """`axes` count in the result."""
    rank = x.rank + len(axes)
    new = {normal_axis(axis, rank) for axis in axes}
    if len(new) < len(axes):
        raise ModelError(f"the axes {list(axes)} repeat")
    lengths = iter(x.shape)
    return reshape(x, [1 if axis in new else next(lengths) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    dropped = {normal_axis(axis, x.rank) for axis in axes}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ModelError(f"the axes {list(axes)} of {list(x.shape)} do not all have length 1")
    return reshape(x, [length for axis, length in enumerate(x.shape) if axis not in dropped])


def transpose(x: Tensor, order: Iterable[int]) -> Tensor:
    axes = [normal_axis(axis, x.rank) for axis in order]
    if sorted(axes) != list(range(x.rank)):
        raise ModelError(f"{axes} is not an order of the axes of {list(x.shape)}")
    if axes == sorted(axes):
        return x
    if isinstance(x, Constant) and x.recipe.operation == "transpose":
        (earlier,), (source,) = x.recipe.parameters, x.recipe.inputs
        if [earlier[axis] for axis in axes] == sorted(axes):  # So a tied embedding is recognised.
            return Constant(source, x.steps)
    shape = tuple(x.shape[axis] for axis in axes)
    folded = fold("transpose", (tuple(axes),), [x], shape, x.dtype)
    if folded is not None:
        return folded
    if isinstance(x, Elementwise) and x.is_fixed:
        # Weights that are dequantised on the device get reordered before it, on upload.
        inputs = (transpose(unsqueeze(y, *range(x.rank - y.rank)), axes) for y in x.inputs)
        return elementwise(x.function, shape, x.dtype, *inputs)
    return View(
        x,
        shape,
        lambda position: tuple(position[axes.index(axis)] for axis in range(len(axes))),
        lambda position: tuple(position[axis] for axis in axes),
    )


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normal_axis(target, x.rank), order.pop(normal_axis(source, x.rank)))
    return transpose(x, order)


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """Take `length` elements along an axis, all of which must exist. `step` may be negative."""
    axis = normal_axis(axis, x.rank)
    shape = dimensions(replaced(x.shape, axis, length))
    ends = hint(start), hint(start) + (hint(length) - 1) * hint(step)
    if hint(length) and not all(0 <= end < hint(x.shape[axis]) for end in ends):
        raise ModelError(f"axis {axis} of {list(x.shape)} lacks {length} elements from {start} on")
    if same(step, 1) and same(length, x.shape[axis]):
        return x
    if isinstance(start, int) and isinstance(step, int):
        if same(shape[axis], 0):
            return full(shape, 0, x.dtype)
        folded = fold("narrow", (axis, start, hint(length), step), [x], shape, x.dtype)
        if folded is not None:
            return folded

    def place(position: Position) -> Position:
        return replaced(position, axis, position[axis] - start)

    return View(
        x,
        shape,
        lambda position: replaced(position, axis, position[axis] * step + start),
        place if same(step, 1) else None,
    )


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0) -> Tensor:
    """Pad the last `len(before)` axes with a scalar. Negative amounts crop."""
    skipped = [0] * (x.rank - len(before))
    starts, ends = [*skipped, *before], [*skipped, *after]
    shape = dimensions(a + n + b for a, n, b in zip(starts, x.shape, ends, strict=True))
    if all(same(amount, 0) for amount in starts + ends):
        return x
    value = reshape(fill, ()) if isinstance(fill, Tensor) else constant(fill, x.dtype)
    if x.is_empty:
        return expand(value, shape)
    if all(isinstance(amount, int) and amount >= 0 for amount in starts + ends):
        widths = tuple(zip(starts, ends, strict=True))
        folded = fold("pad", (widths,), [x, value], shape, x.dtype, _MAX_PAD_GROWTH)
        if folded is not None:
            return folded
    return Pad(x, value, tuple(starts), shape)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = normal_axis(axis, first.rank)
    for part in parts:
        if part.dtype != first.dtype:
            raise ModelError(f"cannot join {first.dtype} and {part.dtype}")
        if part.rank != first.rank or replaced(part.shape, axis, 0) != replaced(
            first.shape, axis, 0
        ):
            raise ModelError(f"cannot join {list(first.shape)} and {list(part.shape)}")
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    parts = [part for part in parts if not same(part.shape[axis], 0)] or [first]
    if len(parts) == 1:
        return parts[0]
    folded = fold("concat", (axis,), parts, shape, first.dtype)
    if folded is not None:
        return folded
    if len(parts) > 2:  # pairs, so that the planner can store a half where bindings run short
        half = len(parts) // 2
        parts = [concat(parts[:half], axis), concat(parts[half:], axis)]
    return Concat(parts, axis, shape)


def lookup(x: Tensor, coordinates: Sequence[Tensor | int], shape: Iterable[Size]) -> Tensor:
    """Gather elements of `x` into `shape`.

    There is a coordinate for each axis of `x`: an integer tensor that broadcasts to `shape`,
    or the number of the result's axis to follow. Negative indices count from the end, and
    those out of range are an error when the model runs.
    """
    shape = dimensions(shape)
    indices = [c for c in coordinates if isinstance(c, Tensor)]
    if not all(is_integer(index.dtype) for index in indices):
        raise ModelError("indices must be integers")
    if same(product(shape), 0):
        return full(shape, 0, x.dtype)
    if x.is_empty:
        raise ModelError(f"cannot take elements from the empty shape {list(x.shape)}")
    # Formulas as indices stay on the device: folding them would need a plan for each value.
    if all(isinstance(index, Constant) for index in indices):
        followed = tuple(c if isinstance(c, int) else None for c in coordinates)
        folded = fold("lookup", (followed, shape), [x, *indices], shape, x.dtype)
        if folded is not None:
            return folded
    return Lookup(x, coordinates, shape)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Replace an axis of `x` by the axes of `indices`, as `numpy.take` does."""
    axis = normal_axis(axis, x.rank)
    if isinstance(indices, Constant) and indices.rank == 0 and is_integer(indices.dtype):
        index, length = int(indices.load()), x.shape[axis]
        if -length <= index < length:
            return squeeze(narrow(x, axis, index if index >= 0 else length + index, 1), axis)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    after = range(axis + indices.rank, len(shape))
    spread = reshape(indices, [*indices.shape, *[1] * len(after)])
    return lookup(x, [*range(axis), spread, *after], shape)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `numpy.take_along_axis`: `indices` broadcast to `x` along the other axes."""
    shape = replaced(x.shape, axis, indices.shape[axis])
    return lookup(x, [indices if i == axis else i for i in range(x.rank)], shape)


def iota(length: Size, dtype: DType = INT64, trailing: int = 0) -> Tensor:
    """Count from 0 to `length` - 1, with `trailing` axes of length 1 after that one."""
    if isinstance(length, int) and length <= MAX_SIZES:
        counts = constant(np.arange(length), dtype)
    else:
        counts = Iota(dimensions([length]), dtype)
    return reshape(counts, [*counts.shape, *[1] * trailing])
