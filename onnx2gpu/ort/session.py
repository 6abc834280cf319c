"""`Session` with the constructor and the extra methods of ONNX Runtime's."""

import os
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from onnx2gpu.conversion import ModelSource
from onnx2gpu.execution.profiling import Timeline
from onnx2gpu.model import Model, Port
from onnx2gpu.ort.capi import RunOptions, SessionOptions, get_available_providers
from onnx2gpu.ort.providers import CPU, VULKAN, ProviderOptions, Providers, choose
from onnx2gpu.session import Session
from onnx2gpu_runtime.errors import Error
from onnx2gpu_runtime.memory.arrays import DeviceArray
from onnx2gpu_runtime.plan import Array


class InferenceSession(Session):
    """A model on a Vulkan device, whichever providers are asked for.

    Args:
        path_or_bytes: As the model of a `Session`.
        sess_options: See `SessionOptions` for those that take effect.
        providers: Names, or pairs of a name and its options. "VulkanExecutionProvider" takes
            `device`, `precision` and `tune`, which mean what they do to a `Session`.
        provider_options: The options of each provider.
        ignored: ONNX Runtime's further keywords, such as `disabled_optimizers`.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **ignored: Any,
    ) -> None:
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._sess_options = deepcopy(sess_options) if sess_options else SessionOptions()
        self._timeline = Timeline() if self._sess_options.enable_profiling else None
        self._profiled_shapes: set[str] = set()
        self._providers = get_available_providers()
        super().__init__(path_or_bytes, *choose(providers, provider_options))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        on_device: bool | Collection[str] = False,
        into: Mapping[str, Array | DeviceArray] | None = None,
    ) -> list[Any]:
        """`Session.run`, with ONNX Runtime's third argument."""
        if run_options and run_options.terminate:
            raise Error("the call was not made, as its RunOptions say to terminate")
        timeline, start = self._timeline, time.perf_counter()
        results = super().run(output_names, input_feed, on_device=on_device, into=into)
        if timeline:
            timeline.add_call(start, time.perf_counter() - start)
            shapes = repr({name: getattr(x, "shape", None) for name, x in input_feed.items()})
            if shapes not in self._profiled_shapes:
                self._profiled_shapes.add(shapes)
                timeline.add_dispatches(time.perf_counter(), self.profile(input_feed))
        return results

    def end_profiling(self) -> str:
        """Stop profiling, write the trace, and return its path. Empty if profiling is off."""
        if not self._timeline:
            return ""
        stem = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        path = f"{stem}_{secrets.token_hex(3)}.json"  # Several sessions may end in one second.
        self._timeline.write(path)
        self._timeline = None
        return path

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The Vulkan provider, which does the work, and the CPU's, which libraries look for."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The settings in force, by provider."""
        settings = {"device": self.device.index, "precision": self.precision, "tune": self._tune}
        return {VULKAN: {name: str(value) for name, value in settings.items()}, CPU: {}}

    _provider_options = property(get_provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Start afresh with other providers, such as for another device or precision."""
        self._open(*choose(providers, provider_options))

    def disable_fallback(self) -> None:
        """Has no effect: a session never falls back to the CPU."""

    def enable_fallback(self) -> None:
        """Has no effect either."""

    def _load(self, source: "ModelSource | Model") -> Model:
        model = super()._load(source)
        inputs, outputs = (
            tuple(map(self._fixed, ports)) for ports in (model.inputs, model.outputs)
        )
        return replace(model, inputs=inputs, outputs=outputs)

    def _fixed(self, port: Port) -> Port:
        if port.shape is None:
            return port
        lengths = self._sess_options.dimensions
        shape = (lengths.get(n, n) if isinstance(n, str) else n for n in port.shape)
        return replace(port, shape=tuple(shape))
