"""The public way to run a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2gpu.conversion import ModelSource, load_model
from onnx2gpu.execution.feeds import check_names, checked
from onnx2gpu.execution.signature import Value, on_host
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.model import Dimension, Metadata, Port, Precision
from onnx2gpu.planner.kernel import Options
from onnx2gpu_runtime.errors import InputError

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

        # These need a Vulkan loader, and converting a model must not.
        from onnx2gpu.execution.executor import Executor
        from onnx2gpu_runtime.device import open_device

        opened = open_device(device)
        options = Options(opened.capabilities, half=(precision or self._model.precision) == "fp16")
        self._executor = Executor(self._model, opened, options, tune)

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

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that `run` must be given."""
        return [_described(port) for port in self._model.inputs]

    def get_outputs(self) -> list[ValueInfo]:
        """The outputs, in the order that `run` returns them."""
        return [_described(port) for port in self._model.outputs]

    def get_modelmeta(self) -> Metadata:
        """What the model says about itself."""
        return self._model.metadata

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
