"""Inputs that calls append to, as a decoder does to its keys and values."""

from collections.abc import Iterable

from onnx2gpu.graph.dtypes import DType
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.tensor import Input, Tensor


class Cache(Input):
    """An input that is longer along an axis in each call."""

    def __init__(self, shape: Iterable[Size], dtype: DType, axis: int) -> None:
        super().__init__(shape, dtype)
        self.axis = axis


class Append(Tensor):
    """A cache and then its new entries, in the cache's own memory. Only those are written."""

    def __init__(self, cache: Cache, entries: Tensor) -> None:
        length = cache.shape[cache.axis] + entries.shape[cache.axis]
        super().__init__(replaced(cache.shape, cache.axis, length), cache.dtype, cache, entries)
        self.axis = cache.axis
