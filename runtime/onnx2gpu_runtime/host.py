"""Work that the host spreads over threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np

from .plan import Array

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
LARGE_BYTES = 2 << 20
"""From this size on, threads save a copy more time than waking them costs."""
_PIECE_BYTES = LARGE_BYTES // 2
_COPY_THREADS = min(CORES, 8)
_copiers = ThreadPoolExecutor(_COPY_THREADS, "onnx2gpu-copy")

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Map over threads. After a failure or an interrupt, calls that have not begun never do."""
    with ThreadPoolExecutor(threads, "onnx2gpu") as pool:
        return list(pool.map(function, items))


def copy(target: Array, source: Array) -> None:
    """Copy between arrays of one shape, on several threads if they are large."""
    pieces = min(_COPY_THREADS, source.nbytes // _PIECE_BYTES)
    if pieces < 2:
        target[...] = source
        return
    if source.flags.c_contiguous and target.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    while len(source) == 1:
        target, source = target[0], source[0]
    step = -(-len(source) // pieces)
    jobs = []
    try:
        for start in range(step, len(source), step):
            piece = slice(start, start + step)
            jobs.append(_copiers.submit(np.copyto, target[piece], source[piece]))
        target[:step] = source[:step]
        for job in jobs:
            job.result()
    except BaseException:
        wait(jobs)  # No thread may go on writing once the caller has moved on.
        raise
