"""Reductions, and what is built from them. The planner fuses those over the same rows."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from onnx2gpu.graph.dtypes import INT32, INT64, DType, highest, is_float, lowest
from onnx2gpu.graph.movement import iota, narrow, normal_axis, reshape
from onnx2gpu.graph.scalars import is_defined
from onnx2gpu.graph.sizes import product, same
from onnx2gpu.graph.tensor import (
    Constant,
    Elementwise,
    Sizes,
    Tensor,
    apply,
    cast,
    constant,
    equal,
    fold,
    full,
    maximum,
    where,
)
from onnx2gpu_runtime.errors import ModelError

Combiner: TypeAlias = Literal["add", "mul", "min", "max"]


class Reduce(Tensor):
    """Combines its input along some axes, which stay with length 1."""

    def __init__(self, combiner: Combiner, x: Tensor, axes: tuple[int, ...]) -> None:
        super().__init__((1 if i in axes else n for i, n in enumerate(x.shape)), x.dtype, x)
        self.combiner, self.axes = combiner, axes


class Softmax(Elementwise):
    """The last step of a softmax, which says what the whole is so that attention can be found."""

    def __init__(self, axes: tuple[int, ...], powers: Tensor, scale: Tensor) -> None:
        super().__init__("mul", powers.shape, powers.dtype, powers, scale)
        self.axes = axes

    @property
    def logits(self) -> Tensor:
        powers = self.inputs[0]
        (shifted,) = powers.inputs
        return shifted.inputs[0]


def identity(combiner: Combiner, dtype: DType) -> float:
    return {"add": 0, "mul": 1, "min": highest(dtype), "max": lowest(dtype)}[combiner]


def reduce(combiner: Combiner, x: Tensor, axes: Iterable[int]) -> Tensor:
    """The reduced axes stay, with length 1. Floats are accumulated in float32 at least."""
    if not is_defined(combiner, x.dtype):
        raise ModelError(f"{combiner} is not defined for {x.dtype}")
    normal = {normal_axis(axis, x.rank) for axis in axes}
    long = tuple(axis for axis in sorted(normal) if not same(x.shape[axis], 1))
    if not long:
        return x
    result = Reduce(combiner, x, long)
    if x.is_empty:
        return full(result.shape, identity(combiner, x.dtype), x.dtype)
    if is_float(x.dtype):
        return result
    operation = "reduce sizes" if isinstance(x, Sizes) else "reduce"
    folded = fold(operation, (combiner, x.dtype, long), [x], result.shape, x.dtype)
    return result if folded is None else folded


def mean(x: Tensor, axes: Iterable[int]) -> Tensor:
    normal = {normal_axis(axis, x.rank) for axis in axes}
    return reduce("add", x, normal) / product(x.shape[axis] for axis in normal)


def reach(x: Tensor) -> tuple[Tensor, Tensor]:
    """How far `x` reaches below zero and above it, from one reduction."""
    both = reshape(maximum(reduce("max", x * _signs(x), range(1, x.rank + 1)), 0), [2])
    below, above = (reshape(narrow(both, 0, side, 1), ()) for side in range(2))
    return below, above


def reach_source(both: Tensor) -> Tensor | None:
    """The tensor whose `reach` it is, if any."""
    match both:
        case Elementwise(
            function="max",
            inputs=(
                Reduce(combiner="max", inputs=(Elementwise(function="mul", inputs=(x, signs)),)),
                Constant() as floor,
            ),
        ):
            is_whole = same(both.size, 2) and same(both.shape[0], 2) and not floor.load().any()
            return x if is_whole and signs.form == _signs(x).form else None
    return None


def _signs(x: Tensor) -> Tensor:
    return reshape(constant([-1, 1], x.dtype), [2, *[1] * x.rank])


def arg_extreme(combiner: Literal["min", "max"], x: Tensor, axis: int, last: bool) -> Tensor:
    """Where the first, or last, extreme lies. NaN counts as the extreme, as in NumPy."""
    axis = normal_axis(axis, x.rank)
    hits = equal(x, reduce(combiner, x, [axis]))
    if is_float(x.dtype):
        hits = hits | apply("isnan", x)
    positions = iota(x.shape[axis], INT32, trailing=x.rank - axis - 1)
    misses = 0 if last else x.shape[axis] - 1
    return cast(reduce("max" if last else "min", where(hits, positions, misses), [axis]), INT64)


def softmax(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = list(axes)
    powers = apply("exp", x - reduce("max", x, axes))
    total = reduce("add", powers, axes)
    if isinstance(total, Reduce) and total.inputs[0] is powers:
        return Softmax(total.axes, powers, 1 / total)
    return powers * (1 / total)


def standardize(x: Tensor, axes: Iterable[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` with mean 0 and variance 1, its mean, and 1 over its standard deviation."""
    axes = list(axes)
    centre = mean(x, axes)
    deviations = x - centre
    scale = 1 / apply("sqrt", mean(deviations * deviations, axes) + epsilon)
    return deviations * scale, centre, scale
