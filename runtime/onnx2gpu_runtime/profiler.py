"""Times each dispatch with the device's own clock."""

from collections.abc import Sequence

import numpy as np

from .commands import BETWEEN_SHADERS, Stream
from .context import Context
from .errors import DeviceError
from .launch import Launch
from .plan import Array
from .vk import ffi, lib

_TIMESTAMPS_PER_SUBMISSION = 4096


def time_dispatches(
    context: Context,
    stream: Stream,
    launch: Launch,
    groups: Sequence[tuple[int, int]],
    repeats: int,
) -> list[float]:
    """The median seconds of each dispatch with its barrier, and 0 for those with no work."""
    adapter = context.adapter
    if not adapter.timestamp_bits:
        raise DeviceError(f"{adapter.name} cannot time its work")
    active = [position for position, (x, y) in enumerate(groups) if x and y]
    batch = max(1, _TIMESTAMPS_PER_SUBMISSION // (len(active) + 1))
    stamps = np.concatenate(
        [
            _stamp(context, stream, launch, min(batch, repeats - done), len(active) + 1)
            for done in range(0, repeats, batch)
        ]
    )
    ticks = np.diff(stamps) & np.uint64((1 << adapter.timestamp_bits) - 1)
    nanoseconds_per_tick = adapter.limits.timestampPeriod or 1.0  # Mali reports zero.
    seconds = np.zeros(len(groups))
    seconds[active] = np.median(ticks, axis=0) * nanoseconds_per_tick * 1e-9
    return [float(value) for value in seconds]


def _stamp(context: Context, stream: Stream, launch: Launch, repeats: int, width: int) -> Array:
    """A row of timestamps for each repeat: one at its start and one after each dispatch."""
    stamps = np.empty((repeats, width), np.uint64)
    pool = context.create(
        "QueryPool", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=stamps.size
    )
    queries = iter(range(stamps.size))
    with stream.once() as commands:

        def mark() -> None:
            stage = lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            lib.vkCmdWriteTimestamp(commands.raw, stage, pool.raw, next(queries))
            commands.barrier(BETWEEN_SHADERS)

        lib.vkCmdResetQueryPool(commands.raw, pool.raw, 0, stamps.size)
        launch.record_uploads(commands)
        for _ in range(repeats):
            mark()
            launch.record_dispatches(commands, mark)

    flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
    target = ffi.from_buffer(stamps)
    result = lib.vkGetQueryPoolResults(
        context.raw, pool.raw, 0, stamps.size, stamps.nbytes, target, stamps.itemsize, flags
    )
    context.check(result, "read timestamps")
    return stamps
