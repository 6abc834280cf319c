"""Det, by Gaussian elimination with partial pivoting."""

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import iota, lookup, narrow, reshape
from onnx2gpu.graph.reduction import arg_extreme
from onnx2gpu.graph.tensor import Tensor, cast, equal, full, where
from onnx2gpu.importer.operators.arguments import widened
from onnx2gpu.importer.registry import operator
from onnx2gpu.limits import check_limit
from onnx2gpu_runtime.errors import ModelError

MAX_ORDER = 128
"""Each column is eliminated by kernels of its own."""


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ModelError(f"the shape {list(x.shape)} is not that of square matrices")
    order, batch = int(x.shape[-1]), x.shape[:-2]
    check_limit(order, MAX_ORDER, "the order of the matrix")
    rest = widened(x)
    result = full((*batch, 1, 1), 1, rest.dtype)
    for remaining in reversed(range(order)):
        chosen = cast(arg_extreme("max", abs(narrow(rest, -1, 0, 1)), -2, last=False), INT32)
        # The chosen row changes places with the first.
        coordinates: list[Tensor | int] = [*range(len(batch)), chosen, x.rank - 1]
        row = lookup(rest, coordinates, (*batch, 1, remaining + 1))
        is_chosen = equal(iota(remaining, INT32, trailing=1) + 1, chosen)
        others = where(is_chosen, narrow(rest, -2, 0, 1), narrow(rest, -2, 1, remaining))
        pivot = narrow(row, -1, 0, 1)
        result = result * where(equal(chosen, 0), pivot, -pivot)
        factors = narrow(others, -1, 0, 1) / where(equal(pivot, 0), 1, pivot)
        rest = narrow(others, -1, 1, remaining) - factors * narrow(row, -1, 1, remaining)
    return cast(reshape(result, batch), x.dtype)
