"""The device arrays that a caller gives to be filled, or to be updated in place."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnx2gpu.execution.results import contents_for
from onnx2gpu.execution.values import Value
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.memory.arrays import DeviceArray, Lease, join
from onnx2gpu_runtime.plan import Array

if TYPE_CHECKING:
    from onnx2gpu.execution.executor import Executor


def split(into: Mapping[str, Any]) -> tuple[Mapping[str, Array], Mapping[str, DeviceArray]]:
    """Those on the host and those on the device."""
    if not isinstance(into, Mapping):
        raise InputError("into takes a dict of arrays, by the names of outputs")
    on_device = {name: x for name, x in into.items() if type(x) is DeviceArray}
    if len(set(map(id, on_device.values()))) < len(on_device):
        raise InputError("into has one DeviceArray for two outputs")
    if len(on_device) == len(into):
        return {}, on_device
    return {name: x for name, x in into.items() if name not in on_device}, on_device


def sources_of(
    targets: Mapping[str, DeviceArray], feed: Mapping[str, Value]
) -> tuple[str | None, ...]:
    """For each, the input that it is, if a run can change it without changing anything else."""
    if list in map(type, feed.values()):  # A sequence may hold it too.
        return (None,) * len(targets)
    names = dict(zip(map(id, feed.values()), feed, strict=True))
    if len(names) < len(feed):
        counts = Counter(map(id, feed.values()))
        names = {key: name for key, name in names.items() if counts[key] == 1}
    return tuple([names.get(id(x)) if type(x.owner) is Lease else None for x in targets.values()])


def fill(
    executor: "Executor",
    targets: Mapping[str, DeviceArray],
    names: Sequence[str],
    values: Sequence[Value],
) -> list[Value]:
    """The outputs, after copying in those that were not written in place."""
    outputs = dict(zip(names, values, strict=True))
    if not (pending := {name: x for name, x in targets.items() if outputs[name] is not x}):
        return list(values)
    pool, changed = executor.device.arrays, set(map(id, pending.values()))

    def kept(value: Any) -> Any:
        """An output may be one of the inputs that are about to change."""
        if isinstance(value, list):
            return list(map(kept, value))
        return join(pool, [value], value.shape) if id(value) in changed else value

    outputs = {name: kept(value) for name, value in outputs.items()}
    contents = {name: contents_for(executor, name, x, outputs[name]) for name, x in pending.items()}
    for name, target in pending.items():
        if target.pool is not pool:
            raise InputError(f"into[{name!r}] is on another device")
    for name, target in pending.items():
        target.assign(contents[name])
    return [targets.get(name, outputs[name]) for name in names]
