"""Which kernels may round to half, and where only the data can tell whether that was too coarse.

`Options.wide` has the nodes that are known to need float32 (see `importer/uses.py`).
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32
from onnx2gpu.graph.half import SMALLEST_NORMAL
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.rewrites.norms import epsilon_after
from onnx2gpu.graph.sizes import product, same_shape
from onnx2gpu.graph.tensor import Elementwise, Tensor, cast, where
from onnx2gpu.planner.fusion.partition import INLINE
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

MAX_OFFSET = 32
"""A row so many standard deviations from zero is rounded to half by up to 1% of one."""
MAX_LOGIT = 64
"""Rounding larger logits to half changes their weights by more than 1%."""
_MASKED = -4096
"""A row of logits that is all below this is padding."""


def deciding_nodes(body: Sequence[Tensor]) -> list[str]:
    """Those whose precision a kernel takes. What it inlines is computed in float32 anyway."""
    return [x.origin for x in body if x is body[-1] or not isinstance(x, INLINE)]


def row_errors(body: Sequence[Tensor], operands: Mapping[Tensor, Storage]) -> Tensor | None:
    """For each row that a kernel normalises, the squared error that an operand in half leaves.

    It is 1 at the limit of what is acceptable.
    """
    if not reads_rounded(operands):
        return None
    sums = (x for x in body if isinstance(x, Reduce) and x.combiner == "add")
    floats = (x for x in sums if x.dtype in (FLOAT16, FLOAT32))
    errors = [error for x in floats for error in _errors(x, body)]
    return functools.reduce(operator.add, errors) if errors else None


def reads_rounded(operands: Mapping[Tensor, Storage]) -> bool:
    return any(x.dtype == FLOAT16 and x.role is Role.SCRATCH for x in operands.values())


def _errors(total: Reduce, body: Sequence[Tensor]) -> Iterator[Tensor]:
    def offset_of(x: Tensor) -> Tensor | None:
        """What is subtracted from each row to give `x`."""
        pair = _arguments(x, "sub", body)
        return cast(pair[1], FLOAT32) if pair and same_shape(pair[1].shape, total.shape) else None

    (terms,) = total.inputs
    choices = _arguments(terms, "where", body) or [terms]
    for logits in (x for choice in choices for x in _arguments(choice, "exp", body)):
        if (peak := offset_of(logits)) is not None:
            yield where(peak > _MASKED, peak * peak / MAX_LOGIT**2, 0)
    if len(factors := set(_arguments(terms, "mul", body))) == 1:
        variance = cast(total, FLOAT32) / product(terms.shape[axis] for axis in total.axes)
        epsilon, is_divisor = epsilon_after(total, body)
        # A rounding error is relative to the value, but is no smaller for subnormal ones.
        limit = (variance + epsilon) * MAX_OFFSET**2
        if (mean := offset_of(*factors)) is not None:
            yield (mean * mean + SMALLEST_NORMAL**2) / limit
        elif is_divisor and epsilon * MAX_OFFSET**2 < SMALLEST_NORMAL**2:
            yield SMALLEST_NORMAL**2 / limit


def _arguments(x: Tensor, function: str, body: Sequence[Tensor]) -> Sequence[Tensor]:
    """If the kernel computes `x` with this function, its arguments. Casts are looked through."""
    x = _uncast(x, body)
    is_match = x in body and isinstance(x, Elementwise) and x.function == function
    return [_uncast(argument, body) for argument in x.inputs] if is_match else ()


def _uncast(x: Tensor, body: Sequence[Tensor]) -> Tensor:
    while x in body and isinstance(x, Elementwise) and x.function in ("cast", "round_cast"):
        x = x.inputs[0]
    return x
