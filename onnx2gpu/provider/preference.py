"""Putting the provider first in every session, for programs that choose providers themselves."""

import logging
from pathlib import Path
from typing import Any

from onnx2gpu.provider import get_ep_name, register
from onnx2gpu.provider.versions import suitable_runtime

logger = logging.getLogger("onnx2gpu")

STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
"""A process with this on its path calls `prefer` when it imports ONNX Runtime."""


def prefer() -> None:
    """No public setting outranks a session's own list, so this wraps a private method."""
    runtime: Any = suitable_runtime()
    create, available = (
        runtime.InferenceSession._create_inference_session,
        runtime.get_available_providers,
    )

    def create_with_ours(
        session: Any, providers: Any, options: Any, *rest: Any, **more: Any
    ) -> Any:
        given = session._sess_options
        if given and given.optimized_model_filepath:
            logger.warning("A session that saves its optimised model is left to ONNX Runtime.")
        elif providers or not (given and given.has_providers()):
            # A program that knows our device memory has registered us by now.
            if get_ep_name() not in available():
                register(device_memory=False)
            providers, options = _with_ours_first(providers, options)
        return create(session, providers, options, *rest, **more)

    runtime.InferenceSession._create_inference_session = create_with_ours
    runtime.get_available_providers = lambda: list(dict.fromkeys([get_ep_name(), *available()]))


def _with_ours_first(providers: Any, options: Any) -> tuple[list[str], list[dict[str, str]]]:
    runtime = suitable_runtime()
    normalized = runtime.capi.onnxruntime_inference_collection.check_and_normalize_provider_args
    names, options = normalized(providers, options, runtime.get_available_providers())
    chosen: dict[str, dict[str, str]] = {get_ep_name(): {}}
    chosen.update(zip(names, options, strict=True))
    return list(chosen), list(chosen.values())
