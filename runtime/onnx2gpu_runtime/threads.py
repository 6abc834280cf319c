"""Work that the host spreads over threads."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from .plan import Array

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
LARGE_BYTES = 1500 << 10
"""From this size on, threads save a copy more time than waking them costs."""
_PIECE_BYTES = LARGE_BYTES // 2
_COPY_THREADS = min(CORES, 4)
"""Four fill the bus, and more are slower."""
_HEAD_START_BYTES = 384 << 10
"""What the caller copies while the others wake, so that it need not sleep at the end."""
_SUBMITTING_BYTES = 128 << 10
"""What each of the others copies while the caller acts on the copy before."""

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def meanwhile(work: Callable[[], object], threads: int) -> Iterator[None]:
    """Call `work` on some new threads during the block, then wait for them and raise their error.

    The standard executors refuse work once the main thread has returned, which servers outlive.
    """
    errors: list[BaseException] = []

    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    crew = [threading.Thread(target=guarded, name="onnx2gpu") for _ in range(threads)]
    try:
        for thread in crew:
            thread.start()
        yield
    finally:
        for thread in filter(threading.Thread.is_alive, crew):
            thread.join()
    if errors:
        raise errors.pop()


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Map over threads. After a failure or an interrupt, calls that have not begun never do."""
    jobs = list(enumerate(items))
    waiting, results = iter(jobs), dict[int, Result]()

    def work() -> None:
        try:
            for number, item in waiting:
                results[number] = function(item)
        finally:
            jobs.clear()

    with meanwhile(work, min(threads, len(jobs)) - 1):
        work()
    return [results[number] for number in range(len(results))]


def copy(target: Array, source: Array) -> None:
    """Copy between arrays of one shape, on several threads if they are large."""
    copy_in_turn([(target, source)], lambda _: None)


def copy_in_turn(pairs: Sequence[tuple[Array, Array]], copied: Callable[[int], object]) -> None:
    """Copy each source to its target, and after each tell `copied` how many are done.

    The other threads go on meanwhile.
    """
    helpers = min(_COPY_THREADS, sum(source.nbytes for _, source in pairs) // _PIECE_BYTES) - 1
    inboxes = _inboxes()[:helpers] if helpers > 0 else []
    try:
        shares = [
            _hand_out(target, source, inboxes, -_SUBMITTING_BYTES if number else _HEAD_START_BYTES)
            for number, (target, source) in enumerate(pairs)
        ]
        for count, (target, source, handed) in enumerate(shares, 1):
            target[...] = source
            for piece in handed:
                piece.wait()
            copied(count)
    except BaseException:
        for inbox in inboxes:  # No thread may go on writing once the caller has moved on.
            inbox.put(last := _Piece(np.empty(0), np.empty(0)))
            last.wait()
        raise


def _hand_out(
    target: Array, source: Array, inboxes: Sequence["SimpleQueue[_Piece]"], extra_bytes: int
) -> tuple[Array, Array, list["_Piece"]]:
    """What is left for the caller, which is so much more than for the others, and their pieces."""
    if not inboxes:
        return target, source, []
    if source.flags.c_contiguous and target.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    while len(source) == 1:
        target, source = target[0], source[0]
    end = len(source)
    step = end * (source.nbytes - extra_bytes) // (source.nbytes * (len(inboxes) + 1))
    step, handed = min(max(step, 0), end // len(inboxes)), []
    for inbox in inboxes:
        handed.append(_Piece(target[end - step : end], source[end - step : end]))
        inbox.put(handed[-1])
        end -= step
    return target[:end], source[:end], handed


class _Piece:
    """Part of a copy. A future would take as long to hand over as half a megabyte to copy."""

    def __init__(self, target: Array, source: Array) -> None:
        self._arrays = target, source
        self._pending = threading.Lock()
        self._pending.acquire()
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            np.copyto(*self._arrays, casting="unsafe")
        except Exception as error:
            self._error = error
        del self._arrays
        self._pending.release()

    def wait(self) -> None:
        with self._pending:
            if self._error:
                raise self._error


@functools.cache
def _inboxes() -> list[SimpleQueue[_Piece]]:
    """One for each helping thread, so that they all wake at once."""
    inboxes = [SimpleQueue[_Piece]() for _ in range(_COPY_THREADS - 1)]
    for inbox in inboxes:
        threading.Thread(target=_serve, args=[inbox], name="onnx2gpu-copy", daemon=True).start()
    return inboxes


def _serve(inbox: SimpleQueue[_Piece]) -> None:
    while True:
        inbox.get().run()
