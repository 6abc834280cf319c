"""Makes the sum over a small image a window, which can share a kernel with the convolution."""

from collections import Counter
from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.convolution import MAX_WINDOW_WIDTH, Geometry, pool
from onnx2gpu.graph.dtypes import is_computed_in_float32
from onnx2gpu.graph.movement import View
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.sizes import hint, product, same_shape
from onnx2gpu.graph.tensor import Elementwise, Tensor, ancestry

MAX_PIXELS = 64
"""One thread adds them all."""


def pool_small_images(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Only where nothing else reads the convolution, as before a classifier."""
    order = ancestry(outputs)
    if not (sums := list(filter(_sums_small_image, order))):
        return list(outputs)
    users = Counter([*outputs, *(x for node in order for x in set(node.inputs))])
    chosen = {x for x in sums if _ends_convolution(x.inputs[0], users)}
    return rewrite(outputs, _as_window, only=chosen) if chosen else list(outputs)


def _sums_small_image(node: Tensor) -> bool:
    if not (isinstance(node, Reduce) and (node.combiner, node.rank) == ("add", 4)):
        return False
    _, _, height, width = node.inputs[0].shape
    is_fixed = isinstance(height, int) and isinstance(width, int)
    is_small = hint(height * width) <= MAX_PIXELS and hint(width) <= MAX_WINDOW_WIDTH
    return node.axes == (2, 3) and is_fixed and is_small and is_computed_in_float32(node.dtype)


def _ends_convolution(x: Tensor, users: Counter[Tensor]) -> bool:
    """Whether it is the epilogue of a product with its pixels as rows, and all that reads that."""
    images, channels, *plane = x.shape
    shape = 1, images * product(plane), channels
    uses, pending = Counter([x]), [x]
    while pending:
        node = pending.pop()
        if uses[node] < users[node]:
            continue
        if isinstance(node, MatMul) and not node.on_codes and same_shape(node.shape, shape):
            return True
        if isinstance(node, Elementwise | View):
            uses.update(set(node.inputs))
            pending += (y for y in set(node.inputs) if uses[y] == users[y])
    return False


def _as_window(total: Tensor) -> Tensor:
    (x,) = total.inputs
    kernel = [hint(length) for length in x.shape[2:]]
    return pool("add", x, Geometry(kernel, kernel, [1, 1], [0, 0], [0, 0]))
