"""Times each dispatch with the device's own clock."""

from itertools import groupby
from operator import itemgetter
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import DeviceError
from ..plan import Array
from ..vulkan.commands import BETWEEN_SHADERS, Stream
from ..vulkan.context import Context
from ..vulkan.vk import ffi, lib
from . import pacing
from .launch import Launch
from .pacing import Step

_TIMESTAMPS_PER_SUBMISSION = 4096
_WARM_UP_SECONDS = 0.4
"""A GPU with little to do lowers its clock, and needs this much full load to raise it again."""
_STAYS_WARM_SECONDS = 1.5
_warmed = WeakKeyDictionary[Context, float]()


def time_dispatches(
    context: Context, stream: Stream, launch: Launch, count: int, repeats: int
) -> list[float]:
    """The median seconds of `count` dispatches with their barriers, and 0 for the empty ones."""
    adapter = context.adapter
    if not adapter.timestamp_bits:
        raise DeviceError(f"{adapter.name} cannot time its work")
    submissions, estimate, _ = launch.schedule
    most = _TIMESTAMPS_PER_SUBMISSION // (count + 1)
    batch = max(1, min(most, int(pacing.SUBMISSION_SECONDS / estimate)) if estimate else most)
    _warm_up(context, stream, launch, batch)
    ticks = np.zeros((repeats, count))
    for done in range(0, repeats, batch):
        rows = ticks[done : done + batch]
        for steps in submissions:
            iterations = {
                position: list(group) for position, group in groupby(steps, itemgetter(0))
            }
            stamps = _stamp(context, stream, launch, list(iterations.values()), len(rows))
            rows[:, list(iterations)] += np.diff(stamps) & np.uint64(
                (1 << adapter.timestamp_bits) - 1
            )
    nanoseconds_per_tick = adapter.limits.timestampPeriod or 1.0  # Mali reports zero.
    return [float(median) * nanoseconds_per_tick * 1e-9 for median in np.median(ticks, axis=0)]


def _warm_up(context: Context, stream: Stream, launch: Launch, repeats: int) -> None:
    is_software = context.adapter.properties.deviceType == lib.VK_PHYSICAL_DEVICE_TYPE_CPU
    if is_software or perf_counter() < _warmed.get(context, -np.inf) + _STAYS_WARM_SECONDS:
        return
    deadline = perf_counter() + _WARM_UP_SECONDS
    with stream.record() as commands:
        launch.record_uploads(commands)
        for _ in range(repeats):
            launch.record_steps(commands, launch.schedule.submissions[0])
            commands.barrier(BETWEEN_SHADERS)
    try:
        while perf_counter() < deadline:
            stream.run(commands)
    finally:
        stream.recycle(commands)
    _warmed[context] = perf_counter()


def _stamp(
    context: Context, stream: Stream, launch: Launch, dispatches: list[list[Step]], repeats: int
) -> Array:
    """A row of timestamps for each repeat: one at its start and one after each dispatch."""
    stamps = np.empty((repeats, len(dispatches) + 1), np.uint64)
    pool = context.create(
        "QueryPool", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=stamps.size
    )
    with stream.once() as commands:
        lib.vkCmdResetQueryPool(commands.raw, pool.raw, 0, stamps.size)
        launch.record_uploads(commands)
        for query, steps in enumerate([[], *dispatches] * repeats):
            launch.record_steps(commands, steps)
            stage = lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            lib.vkCmdWriteTimestamp(commands.raw, stage, pool.raw, query)
            commands.barrier(BETWEEN_SHADERS)

    flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
    target = ffi.from_buffer(stamps)
    result = lib.vkGetQueryPoolResults(
        context.raw, pool.raw, 0, stamps.size, stamps.nbytes, target, stamps.itemsize, flags
    )
    context.check(result, "read timestamps")
    return stamps
