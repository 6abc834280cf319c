"""Moving tensors between ONNX Runtime's values and arrays. This is the cost of every call."""

import threading
from typing import Any

import numpy as np

from onnx2gpu.importer.reader.tensors import DTYPES_BY_CODE
from onnx2gpu.model.elements import is_four_bit
from onnx2gpu.provider import memory
from onnx2gpu.provider.api import Api, Handle, Pointer, ffi
from onnx2gpu.provider.memory import FIRST_ADDRESS, Data
from onnx2gpu.session import Session
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.plan import Array

_SMALL_BYTES = 4096
"""Up to this size a tensor stays on the host, where the plan may need to read it."""
_DTYPES = {code: dtype for code, dtype in DTYPES_BY_CODE.items() if not is_four_bit(dtype)}
_BYTE = np.dtype(np.uint8)
_HOST = memoryview(ffi.buffer(ffi.cast("char*", 1), FIRST_ADDRESS))
"""The host's memory from address 1. Arrays over one buffer take a quarter of the time to make."""


class Tensors(threading.local):
    """What one thread is doing.

    Around a plain `run`, ONNX Runtime copies each input to the device and each output back. So
    that this costs nothing, an array that is written during a run is taken to be passing through.
    It stays on the host, and a part that reads only such arrays gives its outputs there too.
    """

    def __init__(self, api: Api) -> None:
        self._api = api
        self._passing: dict[int, Array] | None = None
        """By address, during a run."""
        self._may_borrow = False
        self._results = tuple(map(ffi.new, ("handle*", "int*", "int64_t**", "size_t*")))

    def start_run(self, may_borrow: bool) -> None:
        """`may_borrow` says that whatever is copied to the device lives as long as the run."""
        self._passing, self._may_borrow = {}, may_borrow

    def end_run(self) -> None:
        passing, self._may_borrow = self._passing or {}, False
        for address, array in passing.items():
            if memory.is_held(address):  # It outlives the run after all.
                memory.replace(address, array, array.copy())
        self._passing = None

    def copy(self, sources: Pointer, targets: Pointer, count: int) -> None:
        for index in range(count):
            address, shape, dtype = self._describe(sources[index])
            target = self._address(targets[index])
            if 0 in shape:
                continue
            if address >= FIRST_ADDRESS:
                data = memory.read(address, shape, dtype)
            elif target < FIRST_ADDRESS:
                raise InputError("the device memory of this value is not the provider's")
            elif self._may_borrow:
                data = _view(address, shape, dtype)
            else:
                data = _view(address, shape, dtype).copy()
            self._write(target, data)

    def compute(
        self, context: Handle, session: Session, inputs: list[tuple[int, str, bool]]
    ) -> None:
        """`inputs` has the position and the name of each, and whether the model has a default."""
        api, result, passing = self._api, self._results[0], self._passing or ()
        feed: dict[str, Data] = {}
        on_device = False
        for index, name, has_default in inputs:
            if status := api.KernelContext_GetInput(context, index, result):
                api.fail(status)
            address, shape, dtype = self._describe(result[0])
            if address < FIRST_ADDRESS:
                feed[name] = _view(address, shape, dtype)
                continue
            feed[name] = data = memory.read(address, shape, dtype)
            if address not in passing:
                on_device = on_device or not has_default
                if type(data) is np.ndarray and data.nbytes > _SMALL_BYTES:
                    feed[name] = session.upload(name, data)
                    memory.write(address, feed[name])
        for index, data in enumerate(session.run(None, feed, on_device=on_device)):
            shape = data.shape
            if status := api.KernelContext_GetOutput(context, index, shape, len(shape), result):
                api.fail(status)
            if 0 not in shape:
                self._write(self._address(result[0]), data)

    def _write(self, address: int, data: Data) -> None:
        if address < FIRST_ADDRESS:
            _view(address, data.shape, data.dtype)[...] = memory.on_host(data)
            return
        memory.write(address, data)
        if type(data) is np.ndarray and (passing := self._passing) is not None:
            passing[address] = data

    def _address(self, value: Handle) -> int:
        api, result = self._api, self._results[0]
        if status := api.GetTensorData(value, result):
            api.fail(status)
        address: int = result[0]
        return address

    def _describe(self, value: Handle) -> tuple[int, tuple[int, ...], np.dtype[Any]]:
        api, (address, code, lengths, rank) = self._api, self._results
        if status := (
            api.GetTensorData(value, address)
            or api.GetTensorElementTypeAndShapeDataReference(value, code, lengths, rank)
        ):
            api.fail(status)
        if (dtype := _DTYPES.get(code[0])) is None:  # No part reads it, but it may be copied.
            return address[0], (api.get("GetTensorSizeInBytes", value),), _BYTE
        return address[0], tuple(ffi.unpack(lengths[0], rank[0])) if rank[0] else (), dtype


def _view(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An empty tensor may have no address."""
    return np.ndarray(shape, dtype, _HOST, address - 1) if address else np.empty(shape, dtype)
