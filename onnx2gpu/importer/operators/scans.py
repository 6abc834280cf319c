"""Running totals, and the selections that count with them."""

import math
from operator import add, mul

from onnx2gpu.graph.dtypes import BOOL, INT32, INT64
from onnx2gpu.graph.folding import NOBODY
from onnx2gpu.graph.host import read_ints, read_sizes
from onnx2gpu.graph.movement import concat, narrow, normal_axis, reshape, take, unsqueeze
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.scan import Combine, cumulate, delayed
from onnx2gpu.graph.scattering import last_writer
from onnx2gpu.graph.sizes import product, same
from onnx2gpu.graph.tensor import Tensor, apply, cast, dimensions, full, maximum, minimum, where
from onnx2gpu.importer.operators.arguments import scalar, widened
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError


@operator("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(add, 0, x, axis, exclusive, reverse)


@operator("CumProd")
def cumulative_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(mul, 1, x, axis, exclusive, reverse)


def _running(
    combine: Combine, identity: int, x: Tensor, axes: Tensor, exclusive: int, reverse: int
) -> Tensor:
    axis = normal_axis(read_ints(scalar(axes))[0], x.rank)
    length = x.shape[axis]
    if x.is_empty:
        return x

    def oriented(y: Tensor) -> Tensor:
        return narrow(y, axis, length - 1, length, -1) if reverse else y

    terms = delayed(oriented(x), axis, identity) if exclusive else oriented(x)
    return oriented(cumulate(combine, terms, axis))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return cast(cumulate(_log_add_exp, widened(x), axis), x.dtype)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    high = maximum(a, b)
    gap = where(apply("isinf", high), -math.inf, minimum(a, b) - high)
    return high + apply("log1p", apply("exp", gap))


def _count_nonzero(x: Tensor) -> Tensor:
    return reduce("add", cast(cast(reshape(x, [x.size]), BOOL), INT32), [0])


def _positions_of_nonzero(count: Tensor, x: Tensor) -> Tensor:
    """In the flattened tensor."""
    (length,) = dimensions(read_sizes(count))
    if same(length, 0):
        return full([0], 0, INT32)
    chosen = cast(reshape(x, [x.size]), BOOL)
    ranks = cumulate(add, cast(chosen, INT32), 0) - 1
    return last_writer(where(chosen, ranks, NOBODY), 0, length)


@operator("NonZero", measure=_count_nonzero)
def nonzero(count: Tensor, x: Tensor) -> Tensor:
    flat = unsqueeze(_positions_of_nonzero(count, x), 0)
    if flat.is_empty or not x.rank:
        return full([x.rank, flat.size], 0, INT64)
    coordinates = [flat / product(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.rank)]
    return cast(concat(coordinates, 0), INT64)


def _count_selected(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1:
        raise ModelError(f"the condition must have one axis, not {list(condition.shape)}")
    return _count_nonzero(condition)


@operator("Compress", measure=_count_selected)
def compress(count: Tensor, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    positions = _positions_of_nonzero(count, condition)
    return take(reshape(x, [x.size]), positions, 0) if axis is None else take(x, positions, axis)
