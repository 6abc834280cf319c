"""Which kernels may round to half, and where only the data can tell whether that was too coarse.

`Options.wide` has the nodes that are known to need float32 (see `importer/uses.py`).
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32
from onnx2gpu.graph.half import SMALLEST_NORMAL
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import product, same, same_shape
from onnx2gpu.graph.tensor import Constant, Elementwise, Tensor, cast
from onnx2gpu.planner.fusion.partition import INLINE
from onnx2gpu.planner.storage import Storage
from onnx2gpu_runtime.plan import Role

MAX_OFFSET = 48
"""Rounding a row to half errs by 1% of its spread if it lies so many spreads from zero."""
_MASKED = -4096
"""A row of logits that is all below this is padding."""


def deciding_nodes(body: Sequence[Tensor]) -> list[str]:
    """Those whose precision a kernel takes. What it inlines is computed in float32 anyway."""
    return [x.origin for x in body if x is body[-1] or not isinstance(x, INLINE)]


def magnified_rows(body: Sequence[Tensor], operands: Mapping[Tensor, Storage]) -> Tensor | None:
    """For each row that a kernel normalises, whether that lays bare the rounding of an operand."""
    if not any(x.dtype == FLOAT16 and x.role is Role.SCRATCH for x in operands.values()):
        return None
    stages = (x for x in body if isinstance(x, Reduce) and x.dtype in (FLOAT16, FLOAT32))
    tests = [test for stage in stages for test in _tests(stage, body)]
    return functools.reduce(operator.or_, tests) if tests else None


def _tests(stage: Reduce, body: Sequence[Tensor]) -> Iterator[Tensor]:
    total = cast(stage, FLOAT32)
    if stage.combiner == "max":
        exponents = (x for node in body for x in _arguments(node, "exp", body))
        if any(stage in _arguments(x, "sub", body) for x in exponents):  # a softmax
            yield (abs(total) > MAX_OFFSET) & (total > _MASKED)
        return
    factors = _arguments(stage.inputs[0], "mul", body)
    if stage.combiner != "add" or len(set(factors)) != 1:
        return
    variance = total / product(stage.inputs[0].shape[axis] for axis in stage.axes)
    epsilon, is_divisor = _after(stage, body)
    # A rounding error is relative to the value, but is no smaller for subnormal ones.
    limit = (variance + epsilon) * MAX_OFFSET**2
    terms = _arguments(factors[0], "sub", body)
    if terms and same_shape(terms[1].shape, stage.shape):
        mean = cast(terms[1], FLOAT32)
        yield mean * mean + SMALLEST_NORMAL**2 > limit
    elif is_divisor and epsilon * MAX_OFFSET**2 < SMALLEST_NORMAL**2:
        yield limit < SMALLEST_NORMAL**2


def _arguments(x: Tensor, function: str, body: Sequence[Tensor]) -> Sequence[Tensor]:
    """If the kernel computes `x` with this function, its arguments. Casts are looked through."""
    x = _uncast(x, body)
    is_match = x in body and isinstance(x, Elementwise) and x.function == function
    return [_uncast(argument, body) for argument in x.inputs] if is_match else ()


def _uncast(x: Tensor, body: Sequence[Tensor]) -> Tensor:
    while x in body and isinstance(x, Elementwise) and x.function in ("cast", "round_cast"):
        x = x.inputs[0]
    return x


def _after(squares: Reduce, body: Sequence[Tensor]) -> tuple[float, bool]:
    """The epsilon that a sum of squares is given, and whether the kernel then divides by it."""
    epsilon = 0.0
    powers: dict[Tensor, int] = {squares: 1}  # The power that turns a value back into a square.
    for node in body:
        sources = [x for x in node.inputs if x in powers]
        if not sources or not isinstance(node, Elementwise):
            continue
        if node.function == "pow" or (node.function == "div" and node.inputs[1] in powers):
            return epsilon, True
        powers[node] = 2 if node.function == "sqrt" else powers[sources[0]]
        for x in node.inputs if node.function in ("add", "max") else ():
            if isinstance(x, Constant) and same(x.size, 1):
                epsilon += abs(float(x.load().item())) ** powers[node]
    return epsilon, False
