"""Constants in the types and layouts that shaders read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.dtypes import FLOAT16, DType
from onnx2gpu.graph.folding import Recipe
from onnx2gpu.graph.half import survives_half
from onnx2gpu.graph.sizes import ceil_div, round_up
from onnx2gpu.graph.tensor import Constant
from onnx2gpu.planner.storage import VECTOR_BYTES, Layout, SlicedLayout, Storage
from onnx2gpu_runtime.plan import Array, Plan, Role, Weight

_BAND_ELEMENTS = 1 << 17
"""Weights are converted this many at a time, which keeps the temporaries small."""


class NeedsFloat32(Exception):
    """The weights of a node turned out not to fit in half precision."""

    def __init__(self, node: str) -> None:
        self.node = node


@dataclass(frozen=True)
class Packing:
    """Makes a weight's contents when it is called."""

    source: Recipe
    dtype: DType
    layout: Layout
    node: str

    def __call__(self) -> Array:
        array = self.source.load()
        if self.dtype == FLOAT16 and array.dtype != FLOAT16 and not survives_half(array):
            raise NeedsFloat32(self.node)
        if isinstance(self.layout, SlicedLayout):
            return _sliced(array, self.layout)
        order, shape = self.layout.order(array.ndim), self.layout.padded(array.shape)
        if shape != array.shape:
            array = np.pad(
                array, [(0, int(n) - m) for n, m in zip(shape, array.shape, strict=True)]
            )
        array = array.transpose(order)
        if block := self.layout.block:
            array = np.moveaxis(array.reshape(*array.shape[:-1], -1, block), -2, 0)
        return np.asarray(array, self.dtype, order="C")


def weight_storage(x: Constant, dtype: DType, layout: Layout, node: str) -> Storage:
    storage = Storage(Role.WEIGHT, dtype, x.shape, layout)
    is_sliced = isinstance(layout, SlicedLayout)
    arrangement = (
        layout if is_sliced else (layout.order(x.rank), layout.padded(x.shape), layout.block)
    )
    key = digest(x.key, dtype.name, arrangement)
    packing = Packing(x.recipe, dtype, layout, node)
    return replace(storage, weight=Weight(key, int(storage.nbytes), packing))


def nodes_with_unfit_weights(plan: Plan) -> frozenset[str]:
    """All that would raise `NeedsFloat32`, so that a model is not planned again for each."""
    nodes = set()
    for weight in filter(None, (buffer.weight for buffer in plan.buffers)):
        try:
            weight.pack()
        except NeedsFloat32 as error:
            nodes.add(error.node)
    return frozenset(nodes)


def _sliced(array: Array, layout: SlicedLayout) -> Array:
    *batch, columns, length = array.shape
    packed = np.empty([int(n) for n in layout.sliced(array.shape)], layout.dtype)
    depth, group = layout.depth, layout.interleaved * layout.apart
    step = round_up(ceil_div(_BAND_ELEMENTS * columns, array.size), group)
    for start in range(0, columns, step):
        band = array[..., start : start + step, :]
        if any(missing := (-band.shape[-2] % group, -length % depth)):
            band = np.pad(band, [(0, n) for n in (*[0] * len(batch), *missing)])
        band = band.reshape(*batch, -1, ceil_div(length, depth), depth).swapaxes(-2, -3)
        for limb, values in enumerate([band] if layout.limbs == 1 else _bfloat16_limbs(band)):
            packed[..., limb, start : start + step, :] = _interleaved(values, layout)
    return packed


def _interleaved(slices: Array, layout: SlicedLayout) -> Array:
    if layout.interleaved == 1:
        return slices
    pairs = np.ascontiguousarray(slices, layout.dtype).view(np.uint32)
    count, per_vector = layout.interleaved, VECTOR_BYTES // pairs.itemsize
    dealt = np.moveaxis(pairs.reshape(-1, count, layout.apart * pairs.shape[-1]), 1, 2)
    vectors = dealt.reshape(len(dealt), -1, count, per_vector).swapaxes(1, 2)
    return vectors.reshape(pairs.shape).view(layout.dtype)


def _bfloat16_limbs(array: Array) -> Iterator[Array]:
    half_step, upper_half = np.uint32(0x8000), np.uint32(0xFFFF0000)
    rest = array.astype(np.float32)
    rest[np.isnan(rest)] = np.nan  # whose bits, unlike some NaNs', survive rounding
    for _ in range(2):
        rounded = (rest.view(np.uint32) + half_step) & upper_half
        yield rounded >> 16
        with np.errstate(invalid="ignore"):
            rest -= rounded.view(np.float32)
