"""Keeps several calls under way, so that one's copies overlap another's compute."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from onnx2gpu_runtime.memory.arrays import DeviceArray

Item = TypeVar("Item")
Result = TypeVar("Result")

is_streaming = ContextVar("is_streaming", default=False)
"""True on the threads of `in_order`."""


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[Result]:
    """Like `map`, with `depth` calls running at once. An error comes after earlier results."""
    pending = deque[Future[Result]]()
    with ThreadPoolExecutor(depth, "onnx2gpu", is_streaming.set, (True,)) as threads:
        for future in _started(function, items, threads):
            pending.append(future)
            if len(pending) >= depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _started(
    function: Callable[[Item], Result], items: Iterable[Item], threads: ThreadPoolExecutor
) -> Iterator[Future[Result]]:
    try:
        for item in items:
            yield threads.submit(function, item)
    except Exception as error:
        failure = Future[Result]()
        failure.set_exception(error)
        yield failure


def snapshot(value: Any) -> Any:
    """A feed, or a part of one, as it is now. Device arrays never change."""
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, Mapping):
        return {name: snapshot(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [snapshot(item) for item in value]
    return np.array(value, subok=True) if hasattr(value, "__array__") else value
