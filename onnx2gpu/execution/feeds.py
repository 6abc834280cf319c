"""Checking what a caller feeds to a model, and casting it where that keeps its meaning."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnx2gpu.limits import MAX_RANK
from onnx2gpu.model import Dimension, Model, Port
from onnx2gpu.model.elements import is_any_float, is_four_bit, widened
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.memory.arrays import DeviceArray
from onnx2gpu_runtime.plan import Array

_MOST_IMAGE_CHANNELS = 4


def check_names(model: Model, feed: Mapping[str, Any]) -> None:
    """Raise unless `feed` has every input that the model needs, and none that it lacks."""
    names = [port.name for port in model.inputs]
    if not isinstance(feed, Mapping):
        raise InputError(
            f"the inputs must be a dict with the keys {names}, not a {type(feed).__name__}"
        )
    known = {port.name for port in model.inputs + model.overridable}
    required = [port.name for port in model.inputs if port.containers[:1] != ("optional",)]
    problems = [f"unknown input {name!r}" for name in feed if name not in known]
    problems += [f"missing input {name!r}" for name in required if name not in feed]
    if problems:
        raise InputError(f"{', '.join(problems)}: the model's inputs are {names}")


def port_kinds(ports: Iterable[Port]) -> dict[str, int]:
    """By name, a number that is equal for ports which take the same values."""
    numbers: dict[object, int] = {}

    def kind(port: Port) -> int:
        fixed = port.shape and tuple(n if isinstance(n, int) else None for n in port.shape)
        return numbers.setdefault((port.dtype, fixed, port.containers), len(numbers))

    return {port.name: kind(port) for port in ports}


def checked(port: Port, value: Any) -> Any:
    """Return `value` as the port takes it: an array of its type, a list of those, or None.

    An array that is already right is not copied, so it may have any strides and be read-only.
    """
    if (
        type(value) is np.ndarray
        and value.dtype is port.dtype
        and not port.containers
        and port.fits(value.shape)
    ):
        return value
    return _contents(port, value, port.containers)


def _contents(port: Port, value: Any, containers: tuple[str, ...]) -> Any:
    if not containers:
        return _tensor(port, value)
    if containers[0] == "optional":
        return None if value is None else _contents(port, value, containers[1:])
    if not isinstance(value, list | tuple):
        raise InputError(f"input {port.name!r} takes a list of arrays, not {type(value).__name__}")
    return [_contents(port, item, containers[1:]) for item in value]


def _tensor(port: Port, value: Any) -> Any:
    tensor = value if isinstance(value, DeviceArray) else _as_array(port, value)
    shape = tuple(tensor.shape)
    if len(shape) > MAX_RANK:
        raise _refusal(port, f"got {len(shape)} axes, past the limit of {MAX_RANK}")
    if not port.fits(shape):
        raise _refusal(port, f"got shape {shape}{_advice(port, shape)}")
    if tensor.dtype == port.dtype:
        return tensor
    if isinstance(tensor, DeviceArray):
        raise _refusal(port, f"got a device array of {tensor.dtype}")
    return _cast(port, tensor)


def _as_array(port: Port, value: Any) -> Array:
    if value is None:
        raise _refusal(port, "got None")
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise _refusal(port, "got an array with masked elements: fill them first")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise _refusal(port, f"got a {type(value).__name__} that is no array ({cause})") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind") or array.dtype.kind == "c":
        raise _refusal(port, f"got {type(value).__name__} of {array.dtype}, not real numbers")
    return array


def _cast(port: Port, array: Array) -> Array:
    """Cast an array. Floats may round, and every other value must stay as it is."""
    dtype, given = port.dtype, array.dtype.name
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if array.dtype.kind == "V":
        # Not every pair of the narrow types has a cast of its own.
        array = widened(array)

    if not is_any_float(dtype):
        if is_any_float(array.dtype):
            raise _refusal(port, f"got {given}: round and cast it yourself if that is meant")
        if dtype.kind == "b":
            low, high = 0, 1
        else:
            count = 2 ** (4 if is_four_bit(dtype) else 8 * dtype.itemsize)
            low = 0 if dtype.name.startswith("uint") else -count // 2
            high = low + count - 1
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise _refusal(port, f"got {given} with the value {extreme}, which is out of range")
        return array.astype(dtype)

    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if is_any_float(array.dtype):
            changed, problem = np.isinf(result) & np.isfinite(array), "is out of range"
        else:
            changed = np.isinf(result) | (result.astype(array.dtype) != array)
            problem = f"{dtype} cannot hold exactly"
    if changed.any():
        raise _refusal(port, f"got {given} with the value {array[changed][0]}, which {problem}")
    return result


def _advice(port: Port, shape: tuple[int, ...]) -> str:
    """Name the usual mistake that would explain a wrong shape, if there is one."""
    if port.fits((1, *shape)):
        return ": the batch axis is missing, add it with x[None]"
    if len(shape) not in (3, 4):
        return ""
    batched = shape if len(shape) == 4 else (1, *shape)
    for layout, order in (("channels-last", (0, 3, 1, 2)), ("channels-first", (0, 2, 3, 1))):
        channels = batched[3 if layout == "channels-last" else 1]
        if channels <= _MOST_IMAGE_CHANNELS and port.fits(tuple(batched[axis] for axis in order)):
            lack, batch = ("", "x") if len(shape) == 4 else (" without a batch axis", "x[None]")
            return f": this looks like a {layout} image{lack}, use {batch}.transpose{order}"
    return ""


def _refusal(port: Port, problem: str) -> InputError:
    def shown(size: Dimension) -> Dimension:
        return "?" if size is None else size

    shape = "any shape" if port.shape is None else f"shape {tuple(map(shown, port.shape))}"
    return InputError(f"input {port.name!r} takes {port.dtype} of {shape}, but {problem}")
