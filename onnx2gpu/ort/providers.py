"""From ONNX Runtime's execution providers and their options to a device and a precision."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from onnx2gpu.conversion import check_precision
from onnx2gpu.model import Precision
from onnx2gpu_runtime.errors import InputError

logger = logging.getLogger("onnx2gpu")

VULKAN, CPU = "VulkanExecutionProvider", "CPUExecutionProvider"
ALIAS_FOLDER = str(Path(__file__).with_name("alias"))
"""A process with this first on its path imports the stand-in as `onnxruntime`."""

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]]

_VARIABLES = {
    "device": "ONNX2GPU_DEVICE",
    "precision": "ONNX2GPU_PRECISION",
    "tune": "ONNX2GPU_TUNE",
}
"""The defaults live in the environment, where child processes find them."""
_FLAGS = {"0": False, "false": False, "1": True, "true": True}


class Settings(NamedTuple):
    """The arguments of `Session`."""

    device: int | None
    precision: Precision | None
    tune: bool


def set_defaults(**options: object) -> None:
    given = {name: str(value) for name, value in options.items() if value is not None}
    _parsed(given)
    os.environ.update({_VARIABLES[name]: value for name, value in given.items()})


def put_first_for_children(folder: str) -> None:
    """Put a folder first on the path of the Python processes that this one starts."""
    folders = [folder, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))


def choose(providers: Providers | None, options: ProviderOptions | None) -> Settings:
    """Only the options of `VULKAN` count. Whichever providers are named, it does the work."""
    chosen = _options_by_provider(providers or (), options)
    for name in chosen.keys() - {VULKAN, CPU}:
        logger.warning("%s is not available: using %s", name, VULKAN)
    return settings(chosen.get(VULKAN, {}))


def settings(options: Mapping[str, Any]) -> Settings:
    """From the options of `VULKAN`, and the defaults for those that are left out."""
    defaults = {name: os.environ[key] for name, key in _VARIABLES.items() if os.environ.get(key)}
    given = {
        "device" if name == "device_id" else name: str(value)
        for name, value in options.items()
        if value is not None
    }
    return _parsed(defaults | given)


def _options_by_provider(
    providers: Providers, options: ProviderOptions | None
) -> dict[str, Mapping[str, Any]]:
    if isinstance(providers, str):
        providers = [providers]
    if options and len(options) != len(providers):
        raise InputError("provider_options must have one dict for each of the providers")
    chosen = {}
    for provider, extra in zip(providers, options or [{}] * len(providers), strict=True):
        match (provider, {}) if isinstance(provider, str) else provider, extra:
            case (str(name), Mapping() as own), Mapping():
                chosen[name] = {**own, **extra}
            case _:
                raise InputError(
                    f"a provider is a name or a pair of a name and a dict, and its options are a "
                    f"dict: got {provider!r} with {extra!r}"
                )
    return dict(chosen)


def _parsed(options: Mapping[str, str]) -> Settings:
    if unknown := sorted(options.keys() - _VARIABLES.keys()):
        raise InputError(f"{VULKAN} takes the options {list(_VARIABLES)}, not {unknown}")
    device, precision = options.get("device"), options.get("precision")
    if device is not None and not device.isdecimal():
        raise InputError(f"device must be an index into onnx2gpu.devices(), not {device!r}")
    check_precision(precision)
    tune = _FLAGS.get(options.get("tune", "0").lower())
    if tune is None:
        raise InputError(f"tune must be true or false, not {options['tune']!r}")
    return Settings(
        None if device is None else int(device), cast(Precision | None, precision), tune
    )
