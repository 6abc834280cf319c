"""Tensors that stay on a device. This module imports without a Vulkan loader."""

import math
import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import InputError
from ..plan import Array
from .indexing import prefix_shape, selected_spans

if TYPE_CHECKING:
    from .array_pool import ArrayPool, Slot


class Pages(mmap.mmap):
    """The `base` of an output that the device wrote in place. No other array has that base."""


class Lease:
    """Gives slots back to their pool once no array lies in them."""

    __slots__ = ("pool", "slots")

    def __init__(self, pool: "ArrayPool", *slots: "Slot") -> None:
        self.pool, self.slots = pool, slots

    def __del__(self) -> None:
        for slot in self.slots:
            self.pool.give_back(slot)

    def prefix_of(self, array: "DeviceArray", shape: tuple[int, ...]) -> "Owner | None":
        return None


class Owner(Protocol):
    """What keeps the memory of an array."""

    @property
    def pool(self) -> "ArrayPool": ...

    def prefix_of(self, array: "DeviceArray", shape: tuple[int, ...]) -> "Owner | None":
        """The owner for a view of the first corner of an array, if it may have that view."""


class DeviceArray(NDArrayOperatorsMixin):
    """A tensor in device memory, which any Session on that device takes as an input.

    Indexing it gives another. NumPy's functions and Python's operators work on a copy on the host.
    """

    __slots__ = ("__weakref__", "dtype", "owner", "room", "shape", "slot")
    __hash__ = object.__hash__

    def __init__(
        self,
        owner: Owner,
        slot: "Slot",
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        room: tuple[int, ...] | None = None,
    ) -> None:
        self.owner = owner
        self.slot = slot
        self.shape = shape
        self.dtype = dtype
        self.room = room
        """If set, the shape of the C-order array in the slot, of which this is the first corner."""

    @property
    def pool(self) -> "ArrayPool":
        return self.owner.pool

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """Copy it to the host."""
        array = np.empty(self.shape, self.dtype)
        compact = self.compact()
        self.pool.read(compact.slot, array.reshape(-1).view(np.uint8))
        return array

    def compact(self) -> "DeviceArray":
        """Itself if its elements lie end to end, and else such a copy."""
        if self.room is None or self.room[1:] == self.shape[1:]:
            return self
        return self._gathered(*selected_spans(self.shape, self.room, ()))

    def __getitem__(self, index: Any) -> "DeviceArray":
        """As NumPy indexes. The start of a cache is a view, and anything else a copy."""
        index = tuple(map(_downloaded, index if isinstance(index, tuple) else (index,)))
        if self.room and (shape := prefix_shape(self.shape, index)):
            owner = self.owner.prefix_of(self, shape)
            if owner:
                return DeviceArray(owner, self.slot, shape, self.dtype, self.room)
        return self._gathered(*selected_spans(self.shape, self.room or self.shape, index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a DeviceArray without axes has no length")
        return self.shape[0]

    def assign(self, source: "Array | DeviceArray") -> None:
        """Take the elements of an array of the same shape and type. No other array changes."""
        data = source.compact() if isinstance(source, DeviceArray) else source
        if type(self.owner) is Lease:
            self.pool.concatenate([_part(data)], self.slot)
        else:  # A growing cache shares its memory with its longer and shorter selves.
            own = join(self.pool, [data], self.shape)
            self.owner, self.slot, self.room = own.owner, own.slot, None

    def _gathered(self, shape: tuple[int, ...], starts: Array, length: int) -> "DeviceArray":
        """A new array of spans of this one's memory, in elements."""
        result, itemsize = empty(self.pool, shape, self.dtype), self.dtype.itemsize
        targets = np.arange(len(starts)) * length * itemsize
        self.pool.copy([(result.slot, self.slot, targets, starts * itemsize, length * itemsize)])
        return result

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceArray cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(x, DeviceArray) for x in written):
            raise InputError("a DeviceArray never changes: write to its numpy() instead")
        options = {name: _downloaded(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_downloaded, inputs), **options)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> NoReturn:
        raise InputError("a DeviceArray cannot be pickled or copied: call its numpy() first")


def _downloaded(value: object) -> object:
    return value.numpy() if isinstance(value, DeviceArray) else value


def _part(x: Array | DeviceArray) -> "Array | tuple[Slot, int]":
    return (x.slot, x.nbytes) if isinstance(x, DeviceArray) else x


def empty(pool: "ArrayPool", shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
    slot = pool.take(math.prod(shape) * dtype.itemsize)
    return DeviceArray(Lease(pool, slot), slot, shape, dtype)


def join(
    pool: "ArrayPool", parts: Sequence[Array | DeviceArray], shape: tuple[int, ...]
) -> DeviceArray:
    """A new array with the elements of all parts, end to end. They have one type."""
    if any(isinstance(part, DeviceArray) and part.pool is not pool for part in parts):
        raise InputError("an input is on another device: pass its numpy() instead")
    parts = [x.compact() if isinstance(x, DeviceArray) else x for x in parts]
    slot = pool.concatenate(list(map(_part, parts)))
    return DeviceArray(Lease(pool, slot), slot, shape, parts[0].dtype)
