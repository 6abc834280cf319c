"""Which releases of ONNX Runtime the provider runs in."""

from types import ModuleType

from onnx2gpu_runtime.errors import UnsupportedError

OLDEST_RUNTIME = 1, 25
"""The first that finds a plug-in provider by its name."""


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def suitable_runtime() -> ModuleType:
    need = "the provider needs onnxruntime {}.{} or later".format(*OLDEST_RUNTIME)
    try:
        import onnxruntime
    except ImportError as error:
        raise UnsupportedError(f"{need}: install onnx2gpu[provider] ({error})") from error
    if release(onnxruntime.__version__) < OLDEST_RUNTIME:
        raise UnsupportedError(f"{need}, not {onnxruntime.__name__} {onnxruntime.__version__}")
    runtime: ModuleType = onnxruntime
    return runtime
