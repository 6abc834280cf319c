"""Inputs that calls append to or write into, as a decoder does with its keys and values."""

from collections.abc import Iterable

from onnx2gpu.graph.dtypes import INT32, DType
from onnx2gpu.graph.movement import iota, lookup, replaced
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.tensor import Input, Tensor, where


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


class Update(Tensor):
    """A cache of fixed size with some entries replaced, in its own memory. Only those are written.

    Args:
        starts: For each sequence, where its entries begin. They wrap around at the cache's end.
            A negative one, which only a call that fails may have, writes nothing.
        clears_rest: Whether a copy has zeros after the entries. In place, the cache keeps its own.
    """

    def __init__(
        self, cache: Tensor, entries: Tensor, starts: Tensor, axis: int, clears_rest: bool
    ) -> None:
        super().__init__(cache.shape, cache.dtype, cache, entries, starts)
        self.axis, self.clears_rest = axis, clears_rest

    def copied(self) -> Tensor:
        """The same as a new tensor, which leaves the cache alone."""
        cache, entries, starts = self.inputs
        capacity = cache.shape[self.axis]
        sources = iota(capacity, INT32, trailing=self.rank - self.axis - 1) - starts
        if self.clears_rest:
            return overwrite(where(sources < 0, cache, 0), entries, sources, self.axis)
        return overwrite(cache, entries, where(sources < 0, sources + capacity, sources), self.axis)


def updated(
    cache: Tensor, entries: Tensor, starts: Tensor, axis: int, clears_rest: bool = False
) -> Tensor:
    """See `Update`. Whether it happens in place is decided once all of the graph is known."""
    update = Update(cache, entries, starts, axis, clears_rest)
    return update if isinstance(cache, Input) and not entries.is_empty else update.copied()


def overwrite(cache: Tensor, update: Tensor, sources: Tensor, axis: int) -> Tensor:
    """Take each element from position `sources` along an axis of `update`, where there is one."""
    if update.is_empty:
        return cache
    inside = (sources >= 0) & (sources < update.shape[axis])
    coordinates: list[Tensor | int] = list(range(cache.rank))
    coordinates[axis] = where(inside, sources, 0)
    return where(inside, lookup(update, coordinates, cache.shape), cache)
