"""onnx2gpu as an execution provider of ONNX Runtime.

>>> onnx2gpu.provider.register()
>>> session = onnxruntime.InferenceSession("model.onnx", providers=["VulkanExecutionProvider"])
"""

import threading
from types import ModuleType

from onnx2gpu.provider.versions import suitable_runtime

__all__ = ["get_ep_name", "get_ep_names", "get_library_path", "register"]

_lock = threading.Lock()
_registered: set[tuple[ModuleType, str]] = set()


def get_ep_name() -> str:
    """The name to ask ONNX Runtime for."""
    from onnx2gpu.ort.providers import VULKAN

    return VULKAN


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [get_ep_name()]


def get_library_path(device_memory: bool = True) -> str:
    """The library for `register_execution_provider_library`, ready for this process to load.

    `device_memory` is as for `register`.
    """
    from onnx2gpu.provider import factory, library

    factory.connect(device_memory)
    return str(library.path(library.HOST))


def register(
    runtime: ModuleType | None = None, name: str | None = None, *, device_memory: bool = True
) -> None:
    """Make the provider available to sessions. Calling this again does nothing.

    Args:
        runtime: `onnxruntime` by default. `onnxruntime_genai` has its own list of providers.
        name: To register it under, by default that of `get_ep_name`.
        device_memory: Whether `io_binding` and `OrtValue` can keep tensors on the device. ONNX
            Runtime then passes all inputs and outputs through that memory, which slows small calls.

    Raises:
        UnsupportedError: ONNX Runtime is missing or too old.
    """
    onnxruntime = suitable_runtime()
    runtime, name = runtime or onnxruntime, name or get_ep_name()
    with _lock:
        if (runtime, name) not in _registered:
            runtime.register_execution_provider_library(name, get_library_path(device_memory))
            _registered.add((runtime, name))
