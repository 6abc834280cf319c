"""Tensors that stay on a device. This module imports without a Vulkan loader."""

import math
import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import InputError
from ..plan import Array

if TYPE_CHECKING:
    from .array_pool import ArrayPool, Slot


class Pages(mmap.mmap):
    """The `base` of an output that the device wrote in place. No other array has that base."""


class DeviceArray(NDArrayOperatorsMixin):
    """A C-order tensor in device memory, which any Session on that device takes as an input.

    NumPy's functions and Python's operators work on a copy of it on the host.
    """

    __slots__ = ("__weakref__", "dtype", "pool", "shape", "slot")
    __hash__ = object.__hash__

    def __init__(
        self, pool: "ArrayPool", slot: "Slot", shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.pool = pool
        self.slot = slot
        self.shape = shape
        self.dtype = dtype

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
        self.pool.read(self.slot, array.reshape(-1).view(np.uint8))
        return array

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
        # Two arrays over one slot would each give it back.
        raise InputError("a DeviceArray cannot be pickled or copied: call its numpy() first")

    def __del__(self) -> None:
        self.pool.give_back(self.slot)


def _downloaded(value: object) -> object:
    return value.numpy() if isinstance(value, DeviceArray) else value


def join(
    pool: "ArrayPool", parts: Sequence[Array | DeviceArray], shape: tuple[int, ...]
) -> DeviceArray:
    """A new array with the elements of all parts, end to end. They have one type."""
    if any(isinstance(part, DeviceArray) and part.pool is not pool for part in parts):
        raise InputError("an input is on another device: pass its numpy() instead")
    sources = [(x.slot, x.nbytes) if isinstance(x, DeviceArray) else x for x in parts]
    return DeviceArray(pool, pool.concatenate(sources), shape, parts[0].dtype)
