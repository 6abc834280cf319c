"""onnx2gpu as a backend in the sense of `onnx.backend.base`.

>>> outputs = onnx2gpu.backend.prepare(model).run([x])

The device "CPU", which that interface has as its default, stands for onnx2gpu's default device.
"VULKAN:1" is `onnx2gpu.devices()[1]`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper
from onnx.backend import base

from onnx2gpu.conversion import load_model
from onnx2gpu.session import Session
from onnx2gpu_runtime.errors import InputError, ModelError, UnsupportedError

_DEVICE = re.compile(r"CPU|VULKAN(?::(?P<index>[0-9]+))?")


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: Session) -> None:
        self.session = session
        names = [output.name for output in session.get_outputs()]
        self._outputs = base.namedtupledict("Outputs", names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take one array, a list in the model's order, or a dict. Outputs go by name or number."""
        if not isinstance(inputs, Mapping):
            inputs = _named([port.name for port in self.session.get_inputs()], inputs)
        return self._outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Tell whether the model converts. That needs no device."""
        try:
            load_model(model)
        except (ModelError, UnsupportedError):
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Of the keywords, `precision` and `tune` are those of `Session` and others are ignored."""
        if not (match := _DEVICE.fullmatch(device)):
            raise InputError(f"the device must be 'CPU', 'VULKAN' or 'VULKAN:N', not {device!r}")
        index = int(match["index"]) if match["index"] else None
        return BackendRep(Session(model, index, kwargs.get("precision"), kwargs.get("tune", False)))

    @classmethod
    def run_model(
        cls, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on tensors, in the newest opset unless `opset_version` names another."""
        if not isinstance(inputs, Mapping):
            inputs = _named([name for name in node.input if name], inputs)
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        # An output must declare a type, but it has the one that its operator gives it.
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            for name in filter(None, node.output)
        ]
        opset = kwargs.get("opset_version", 1 if node.domain else defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, ports, outputs),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _DEVICE.fullmatch(device) is not None


def _named(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"got {len(values)} inputs for {list(names)}")
    return dict(zip(names, values, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
