"""The public way to run a model."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from onnx2gpu.conversion import ModelSource, load_model
from onnx2gpu.execution.feeds import check_names, checked
from onnx2gpu.execution.signature import Value, on_host
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.model import Dimension, Metadata, Port, Precision
from onnx2gpu.modelfile import model_bytes
from onnx2gpu.planner.kernel import Options
from onnx2gpu.streaming import in_order, snapshot
from onnx2gpu_runtime.errors import Error, InputError

if TYPE_CHECKING:
    from onnx2gpu.execution.executor import Executor
    from onnx2gpu_runtime.discovery import DeviceInfo

logger = logging.getLogger("onnx2gpu")

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}
_NOTHING: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ValueInfo:
    """An input or output, described as ONNX Runtime does."""

    name: str
    shape: list[Dimension]
    """An open dimension is its name, or None."""
    type: str
    """Such as "tensor(float)"."""


class Session:
    """A model on a device.

    Threads may share one, and their calls overlap. It pickles with its model. As a context
    manager, it closes at the end of the block.

    Args:
        model: The path or the bytes of an ONNX model or a model.bin, or a `ModelProto`.
        device: An index into `onnx2gpu.devices()`. By default the first, which is the best.
        precision: "fp16" stores tensors in half precision and still accumulates in float32.
            "fp32" computes in the model's own types, which is the default unless the model was
            converted with "fp16". Inputs and outputs keep their declared types either way.
        tune: Time the candidates for each kernel when a shape is first seen, and use the
            fastest. The results are cached on disk.
    """

    def __init__(
        self,
        model: ModelSource,
        device: int | None = None,
        precision: Precision | None = None,
        tune: bool = False,
    ) -> None:
        if precision not in (None, "fp32", "fp16"):
            raise InputError(f"precision must be 'fp32' or 'fp16', not {precision!r}")
        self._model = load_model(model)
        self._ports = {port.name: port for port in self._model.inputs + self._model.overridable}
        self._input_names = {port.name for port in self._model.inputs}
        self._device_index, self._precision, self._tune = device, precision, tune
        self._closed = False
        self._executor = self._open()

    @property
    def device(self) -> "DeviceInfo":
        """The entry of `onnx2gpu.devices()` that this runs on."""
        return self._executor.device.info

    @property
    def precision(self) -> Precision:
        """The precision that was asked for, or else the model's default."""
        return self._precision or self._model.precision

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Compute the named outputs, or all of them, as new arrays."""
        overridden, feed = _NOTHING, dict[str, Value]()
        if type(input_feed) is not dict or input_feed.keys() != self._input_names:
            check_names(self._model, input_feed)
            overridden = frozenset(input_feed) - self._input_names
            feed = dict.fromkeys(self._input_names)
        for name, value in input_feed.items():
            feed[name] = checked(self._ports[name], value)
        positions = self._positions(output_names) if output_names else None
        seen = {id(value) for value in feed.values()}
        results = self._executor.run(feed, overridden)
        if positions:
            results = [results[position] for position in positions]
        return [self._owned(result, seen) for result in results]

    def stream(
        self,
        feeds: Iterable[Mapping[str, Any]],
        output_names: Sequence[str] | None = None,
        *,
        depth: int = 3,
        copy: bool = True,
    ) -> Iterator[list[Any]]:
        """Yield what `run` gives for each feed, in order, overlapping transfers with compute.

        Args:
            feeds: Read as the work proceeds, so there may be no end to them.
            output_names: As for `run`.
            depth: How many calls are under way at once. Each needs its own working memory.
            copy: Whether to copy each feed's arrays as it is read. That is needless if they are
                not changed before their result is yielded.
        """
        if depth < 1:
            raise InputError(f"depth must be at least 1, not {depth}")
        return in_order(
            partial(self.run, output_names), map(snapshot, feeds) if copy else feeds, depth
        )

    def with_device(self, device: int | None) -> Self:
        """A new session of the same model and settings, on another device."""
        other = object.__new__(type(self))
        vars(other).update(self._settings(), _device_index=device)
        other._executor = other._open()
        return other

    def close(self) -> None:
        """Free the device's memory, once calls under way have finished. Outputs stay valid."""
        self._closed = True
        self._model = replace(self._model, initializers={})
        vars(self).pop("_executor", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self._settings() | {"_model": model_bytes(self._model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=load_model(state["_model"]))

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that `run` must be given."""
        return [_described(port) for port in self._model.inputs]

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The inputs that have a default in the model."""
        return [_described(port) for port in self._model.overridable]

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, in the order that `run` returns them."""
        return [_described(port) for port in self._model.outputs]

    def get_modelmeta(self) -> Metadata:
        """What the model says about itself."""
        return self._model.metadata

    @cached_property
    def _executor(self) -> "Executor":
        """Only an unpickled session gets here: it takes a device when it first needs one."""
        return self._open()

    def _open(self) -> "Executor":
        # These need a Vulkan loader, and converting a model must not.
        from onnx2gpu.execution.executor import Executor
        from onnx2gpu_runtime.device import open_device

        self._check_open()
        device = open_device(self._device_index)
        logger.debug("Opening a model on %s in %s", device.info.name, self.precision)
        options = Options(device.capabilities, half=self.precision == "fp16")
        return Executor(self._model, device, options, self._tune)

    def _check_open(self) -> None:
        if self._closed:
            raise Error("the session is closed")

    def _settings(self) -> dict[str, Any]:
        """All that a session is, apart from what it holds on its device."""
        self._check_open()
        return {name: value for name, value in vars(self).items() if name != "_executor"}

    def _positions(self, output_names: Sequence[str]) -> list[int]:
        names = [port.name for port in self._model.outputs]
        if isinstance(output_names, str) or not set(output_names) <= set(names):
            raise InputError(f"cannot compute {output_names!r}: the model's outputs are {names}")
        return [names.index(name) for name in output_names]

    def _owned(self, value: Value, seen: set[int]) -> Any:
        """A result that shares no memory with an input, a constant or another result."""
        if type(value) is np.ndarray and value.base is None and id(value) not in seen:
            seen.add(id(value))
            return value
        if isinstance(value, list):
            return [self._owned(item, {id(item)}) for item in value]
        if isinstance(value, Tensor):
            return np.array(self._executor.array(value), order="C")
        return None if value is None else np.array(on_host(value), order="C")


def _described(port: Port) -> ValueInfo:
    name = f"tensor({_ONNX_TYPE_NAMES.get(port.dtype.name, port.dtype.name)})"
    for container in reversed(port.containers):
        name = f"{container}({name})"
    return ValueInfo(port.name, list(port.shape or ()), name)
