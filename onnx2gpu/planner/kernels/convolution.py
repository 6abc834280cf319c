"""Large dense convolutions, whose taps share a tile of the input."""

import math
from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.convolution import Convolution, Patches
from onnx2gpu.graph.movement import Reshape, reshape
from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.convolution import Problem, candidates, tiles
from onnx2gpu.planner.kernels import matmul
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.mma import fragments
from onnx2gpu.planner.mma.halo import Halo
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Load, Select, Value, is_zero, loads

MIN_TAPS, MAX_TAPS = 5, 25
"""Fewer gain nothing from sharing their input, and more would be too much code."""
MIN_PRODUCTS_PER_CORE = 1 << 21
"""A smaller convolution is over sooner without the barriers."""
MIN_PIXELS = 2304
"""Of an image. Too many of a smaller one's rectangles hang over its edges."""
_TYPICAL_COLUMNS = 128
_LEAST_REREADS = 2
"""Neighbouring tiles overlap."""

place = matmul.place


def with_halo(product: MatMul, options: Options) -> Tensor | None:
    """The same result from a `Convolution`, if the product is a convolution that suits one."""
    view, filters = product.inputs
    patches = view.inputs[0] if isinstance(view, Reshape) else None
    if not (isinstance(patches, Patches) and product.shape[0] == 1 and filters.is_fixed):
        return None
    geometry, (padded,) = patches.geometry, patches.inputs
    products = hint(product.size) * hint(filters.shape[-1])
    if not (
        len(geometry.kernel) <= 2
        and set(geometry.strides) == {1}
        and MIN_TAPS <= math.prod(geometry.kernel) <= MAX_TAPS
        and products >= MIN_PRODUCTS_PER_CORE * options.target.cores
    ):
        return None
    rereads = max(ceil_div(int(product.shape[-1]), _TYPICAL_COLUMNS), _LEAST_REREADS)
    node = Convolution(_read_less_often(padded, rereads), filters, patches)
    if math.prod(map(hint, node.shape[1:-1])) < MIN_PIXELS:
        return None
    found = engine([node], [node.origin], options)
    if not found or not any(tiles(_problem(node, found), options.target)):
        return None
    return reshape(node, product.shape)


def _read_less_often(x: Tensor, rereads: int) -> Tensor:
    if isinstance(x, Packed):
        return x.but(rereads=rereads)
    return x.with_inputs([_read_less_often(x.inputs[0], rereads), *x.inputs[1:]])


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> Halo | None:
    (node,) = anchors
    assert isinstance(node, Convolution)
    in_half = options.in_half(node.dtype, nodes)
    found = fragments.engine_on(options.capabilities, node.dtype, in_half)
    if found and options.is_decoder:
        found = found.with_plain_weights()
    return Halo(**vars(found), block=node.block) if found else None


def rank(spec: KernelSpec) -> Ranked:
    (node,) = spec.anchors
    assert isinstance(node, Convolution) and isinstance(spec.engine, Halo)
    x = node.inputs[0]
    value = spec.evaluator().value(x, probe(x.shape, 1, spec.engine.lanes)[0])
    sizes = [load.storage.dtype.itemsize for load in loads(value)]
    converts = max(sizes, default=0) > 2 or not _is_copy(value)
    held = max(sizes, default=0) if _is_copy(value) else sum(sizes)
    problem = _problem(node, spec.engine)._replace(
        itemsize=max(sizes, default=0),
        words=spec.engine.lanes * held // 4,
        converts=converts,
        can_split=spec.can_split,
    )
    return Ranked(problem, candidates(problem, spec.options.target))


def _is_copy(value: Value) -> bool:
    if isinstance(value, Select):
        return all(map(_is_copy, value.operands))
    return isinstance(value, Load) or is_zero(value)


def _problem(node: Convolution, found: Halo) -> Problem:
    """As if it read stored halves, which is all that can be assumed before fusion."""
    images, *lengths, outputs = map(hint, node.shape)
    height, width = (1, *lengths)[-2:]
    down, across = (1, *node.geometry.spans)[-2:]
    lines, taps = (1, *node.geometry.kernel)[-2:]
    channels, kernel = int(node.inputs[0].shape[1]), (lines, taps)
    reach = down - 1, across - 1
    sizes = images, height, width, channels, outputs, kernel, reach
    return Problem(*sizes, itemsize=2, words=4, converts=False, can_split=False, engine=found)
