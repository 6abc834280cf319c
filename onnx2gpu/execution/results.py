"""Which outputs a call asks for, and how they reach the caller."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnx2gpu.execution.values import Data, Value
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.model import Body
from onnx2gpu.model.elements import is_four_bit
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.memory.arrays import DeviceArray, Pages, join
from onnx2gpu_runtime.plan import Array, Extents

if TYPE_CHECKING:
    from onnx2gpu.execution.executor import Executor
    from onnx2gpu.execution.variant import Variant
    from onnx2gpu_runtime.running.workspace import Workspace


class Request(NamedTuple):
    names: tuple[str, ...]
    on_device: frozenset[str]
    body: Body
    """Its outputs match `names`."""
    four_bit: Mapping[str, np.dtype[Any]]
    """The types of the outputs that have 4 bits, and are computed as bytes."""


def request(
    executor: "Executor",
    names: Sequence[str] | None,
    on_device: bool | Collection[str],
    filled: Sequence[str] = (),
    sources: Sequence[str | None] = (),
) -> Request:
    """The outputs `filled` go into device arrays, which are the inputs `sources` or no inputs."""
    model = executor.model
    values = dict(zip((port.name for port in model.outputs), model.body.outputs, strict=True))
    if names and (isinstance(names, str) or not values.keys() >= set(names)):
        raise InputError(f"the model's outputs are {list(values)}, not {names!r}")
    names = tuple(names or (port.name for port in model.outputs))
    kept = frozenset((names if on_device else ()) if isinstance(on_device, bool) else on_device)
    if isinstance(on_device, str) or not kept <= set(names):
        raise InputError(f"on_device takes True or a list out of {list(names)}, not {on_device!r}")
    if not set(filled) <= set(names):
        raise InputError(f"into takes a dict of arrays whose keys are out of {list(names)}")
    kept = kept.union(filled)
    in_place = tuple((values[k], name) for k, name in zip(filled, sources, strict=True) if name)
    on_the_host = frozenset(values[name] for name in names if name not in kept)
    outputs = tuple(values[name] for name in names)
    four_bit = {p.name: p.dtype for p in model.outputs if is_four_bit(p.dtype) and not p.containers}
    body = executor.segments.bodies.selection(outputs, on_the_host, in_place)
    return Request(names, kept, body, four_bit)


def owned(executor: "Executor", value: Value, seen: set[int]) -> Any:
    """A result on the host that shares no memory with an input, a constant or another result."""
    is_whole = type(value) is np.ndarray and type(value.base) in (NoneType, Pages)
    if is_whole and id(value) not in seen:
        seen.add(id(value))
        return value
    if isinstance(value, list):
        return [owned(executor, item, {id(item)}) for item in value]
    if isinstance(value, DeviceArray):
        return value.numpy()
    return None if value is None else np.array(_host_array(executor, value), order="C")


def on_the_device(executor: "Executor", value: Value) -> Any:
    """The host makes tiny results and constants, so those are uploaded."""
    if isinstance(value, list):
        return [on_the_device(executor, item) for item in value]
    if value is None or isinstance(value, DeviceArray):
        return value
    if isinstance(value, Tensor | np.ndarray) and 0 in value.shape:
        return executor.empty(value.shape, value.dtype)
    array = _host_array(executor, value)
    return join(executor.device.arrays, [array], array.shape)


def _host_array(executor: "Executor", value: Any) -> Array:
    return executor.array(value) if isinstance(value, Tensor) else np.asarray(value)


class Targets:
    """The arrays that a caller gives to be filled. It is a `runner.Launcher` that fills them."""

    def __init__(self, into: Mapping[str, Array], asked: Request, inputs: Collection[Any]) -> None:
        on_the_host = [name for name in asked.names if name not in asked.on_device]
        if not into.keys() <= set(on_the_host):
            raise InputError(f"into takes a dict of arrays whose keys are out of {on_the_host}")
        for name, array in into.items():
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise InputError(f"into[{name!r}] must be a writable NumPy array or a DeviceArray")
            if any(_overlaps(array, value) for value in inputs):
                raise InputError(f"into[{name!r}] shares memory with an input")
        for first, second in combinations(into, 2):
            if _overlaps(into[first], into[second]):
                raise InputError(f"into[{first!r}] shares memory with into[{second!r}]")
        self.arrays = into
        self._values = dict(zip(asked.names, asked.body.outputs, strict=True))

    def __call__(
        self, workspace: "Workspace", variant: "Variant", extents: Extents, inputs: Sequence[Data]
    ) -> Sequence[Data]:
        plan = variant.plan
        into: list[Array | None] = [None] * len(plan.outputs)
        for name, array in self.arrays.items():
            if (number := variant.output_number(self._values[name])) is not None:
                dtype = plan.buffers[plan.outputs[number]].dtype
                _check_fits(name, array, extents.output_shapes[number], dtype)
                into[number] = array
        assert variant.program
        return workspace.run(variant.program, extents, inputs, into)

    def filled(self, executor: "Executor", name: str, value: Value) -> Array:
        """The caller's array, after copying in a result that no dispatch wrote there."""
        if value is not (target := self.arrays[name]):
            target[...] = np.asarray(contents_for(executor, name, target, value))
        return target


def contents_for(executor: "Executor", name: str, target: Data, value: Value) -> Data:
    """An output's value, if it fits the caller's array."""
    if value is None or isinstance(value, list):
        raise InputError(f"output {name!r} is no tensor, so it cannot go into an array")
    data = value if isinstance(value, DeviceArray) else _host_array(executor, value)
    _check_fits(name, target, data.shape, data.dtype)
    return data


def _check_fits(name: str, array: Data, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (array.shape, array.dtype) != (shape, dtype):
        raise InputError(
            f"output {name!r} is {dtype} of shape {shape}, "
            f"but its array is {array.dtype} of shape {array.shape}"
        )


def _overlaps(array: Array, value: Any) -> bool:
    if isinstance(value, list):
        return any(_overlaps(array, item) for item in value)
    return isinstance(value, np.ndarray) and np.shares_memory(array, value)
