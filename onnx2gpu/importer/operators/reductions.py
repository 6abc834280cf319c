"""Reductions over axes, and the softmax family."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from onnx2gpu.graph.dtypes import INT32, is_integer
from onnx2gpu.graph.host import read_ints
from onnx2gpu.graph.movement import iota, normal_axis, reshape, squeeze
from onnx2gpu.graph.reduction import arg_extreme, mean, reduce, softmax
from onnx2gpu.graph.sizes import product, same
from onnx2gpu.graph.tensor import Tensor, apply, cast, equal, where
from onnx2gpu.importer.operators import integer_reductions
from onnx2gpu.importer.operators.arguments import check_least, check_rank, widened
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

Reduction: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]
"""Keeps the axes that it reduces, and may return a wider type than it was given."""


_sum = partial(reduce, "add")


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = widened(x)
    peak = reduce("max", x, axes)
    shift = where(apply("isinf", peak), 0, peak)
    return apply("log", _sum(apply("exp", x - shift), axes)) + shift


def lp_norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The `p`-th root of the `total` of the `p`-th powers, in float32 at least."""
    check_least(1, p=p)
    x = widened(x)
    if p == 1:
        return total(abs(x))
    if p == 2:
        return apply("sqrt", total(x * x))
    return apply("pow", total(apply("pow", abs(x), p)), 1 / p)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceMean": mean,
    "ReduceProd": partial(reduce, "mul"),
    "ReduceMin": partial(reduce, "min"),
    "ReduceMax": partial(reduce, "max"),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: lp_norm(x, 2, lambda powers: _sum(powers, axes)),
    "ReduceLogSum": lambda x, axes: apply("log", _sum(widened(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
_OF_INTEGERS: dict[str, Reduction] = {
    "ReduceMean": integer_reductions.mean,
    "ReduceL2": integer_reductions.norm,
    "ReduceLogSumExp": integer_reductions.log_sum_exp,
}


def _reduce(
    reduction: Reduction,
    of_integers: Reduction,
    x: Tensor,
    axes_input: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axes = axes if axes_input is None else read_ints(axes_input)
    if not axes and not noop_with_empty_axes:
        axes = range(x.rank)
    result = cast((of_integers if is_integer(x.dtype) else reduction)(x, axes), x.dtype)
    return result if keepdims else squeeze(result, *axes)


def _arg_extreme(
    combiner: Literal["min", "max"],
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if same(x.shape[normal_axis(axis, x.rank)], 0):
        raise ModelError(f"axis {axis} of {list(x.shape)} is empty, so it has no extreme")
    result = arg_extreme(combiner, x, axis, bool(select_last_index))
    return result if keepdims else squeeze(result, axis)


def _global_pool(reduction: Reduction, x: Tensor) -> Tensor:
    check_rank(x, 2)
    return cast(reduction(x, range(2, x.rank)), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    check_least(1, p=p)
    return _global_pool(lambda x, axes: lp_norm(x, p, lambda powers: _sum(powers, axes)), x)


def _softmax(x: Tensor, axis: int) -> Tensor:
    return softmax(widened(x), [axis])


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    x = widened(x)
    shifted = x - reduce("max", x, [axis])
    # Summed apart from the peak's 1, tiny terms survive in a probability that is almost 1.
    is_peak = equal(shifted, 0)
    others = _sum(where(is_peak, 0, apply("exp", shifted)), [axis])
    return shifted - apply("log1p", others + (_sum(cast(is_peak, x.dtype), [axis]) - 1))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = iota(x.shape[axis], INT32, trailing=x.rank - axis - 1)
    return equal(positions, cast(arg_extreme("max", x, axis, last=False), INT32))


def _along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = -1) -> Tensor:
    return cast(function(x, normal_axis(axis, x.rank)), x.dtype)


def _from_axis_on(function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    """Before opset 13, `axis` and all after it count as one."""
    axis = normal_axis(axis, x.rank)
    rows = reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    return reshape(_along_axis(function, rows), x.shape)


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(partial(_reduce, _reduction, _OF_INTEGERS.get(_name, _reduction)))
for _name, _function in {
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}.items():
    operator(_name)(partial(_from_axis_on, _function))
    operator(_name, since=13)(partial(_along_axis, _function))
operator("ArgMin")(partial(_arg_extreme, "min"))
operator("ArgMax")(partial(_arg_extreme, "max"))
operator("GlobalAveragePool")(partial(_global_pool, _REDUCTIONS["ReduceMean"]))
operator("GlobalMaxPool")(partial(_global_pool, _REDUCTIONS["ReduceMax"]))
