"""Divides a run into submissions that a watchdog will not take for a hang.

Windows resets a GPU that spends two seconds on one. This module imports without a Vulkan loader.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..capabilities import Capabilities
from ..plan import Extents, Plan

SUBMISSION_SECONDS = 0.25
"""By the rates below, which are those of a slow GPU."""
DISPATCH_SECONDS = 1.0
"""A longer one is cut into pieces. This is more, as each cut leaves the device idle for a while."""
_OPERATIONS_PER_SECOND = 10e9
"""For one multiprocessor, as is the next."""
_BYTES_PER_SECOND = 2e9
_MATRIX_SPEEDUP = 8
_LAUNCH_SECONDS = 5e-6

Step = tuple[int, int, bool, range | None]
"""The index of a dispatch, its iteration, whether all earlier steps must finish first, and which
columns of its grid of workgroups to run, unless that is all of them.
"""
_UNCUT = (None,)


class Schedule(NamedTuple):
    submissions: list[list[Step]]
    """There is at least one. Dispatches without workgroups are left out."""
    seconds: float
    """The estimate for all of them."""
    slices: list[int]
    """For each submission, how many of `Plan.slices` must have been written before it."""


class Pacer:
    """The part of that work which is the same for every shape."""

    def __init__(self, plan: Plan, capabilities: Capabilities) -> None:
        self._multiprocessors = capabilities.multiprocessors
        self._barriers = [dispatch.barrier for dispatch in plan.dispatches]
        uses = {(i, b.buffer) for i, each in enumerate(plan.dispatches) for b in each.bindings}
        self._users, self._buffers = np.array(list(uses), np.intp).reshape(-1, 2).T
        ranks = {plan.inputs[position]: rank for rank, position in enumerate(plan.slices, 1)}
        self._slices = [
            max((ranks.get(binding.buffer, 0) for binding in dispatch.bindings), default=0)
            for dispatch in plan.dispatches
        ]
        self._byte_rate = _BYTES_PER_SECOND * capabilities.multiprocessors
        self._operation_rate = _OPERATIONS_PER_SECOND * capabilities.multiprocessors
        if capabilities.matrix:
            self._operation_rate *= _MATRIX_SPEEDUP

    def schedule(self, extents: Extents) -> Schedule:
        costs = self._seconds_per_iteration(extents)
        submissions: list[list[Step]] = [[]]
        steps, spent, total, barrier = submissions[0], 0.0, 0.0, False
        slices = [int(any(self._slices))]
        for position, (x, y) in enumerate(extents.groups):
            barrier = barrier or self._barriers[position]
            if not (x and y):
                continue
            cost, needed = costs[position], self._slices[position]
            pieces = _UNCUT if cost <= DISPATCH_SECONDS else self._cut(x, y, cost)
            cost /= len(pieces)
            for iteration in range(extents.iterations.get(position) or 1):
                for columns in pieces:
                    if steps and (spent + cost > SUBMISSION_SECONDS or needed > slices[-1]):
                        submissions.append(steps := [])
                        slices.append(slices[-1])
                        spent, total = 0.0, total + spent
                    if needed > slices[-1]:
                        slices[-1] = needed
                    steps.append((position, iteration, barrier or iteration > 0, columns))
                    spent += cost
            barrier = False
        return Schedule(submissions, total + spent, slices)

    def _cut(self, x: int, y: int, seconds: float) -> Sequence[range | None]:
        """No piece leaves multiprocessors without work, as it would then take no less time."""
        count = min(math.ceil(seconds / DISPATCH_SECONDS), x, x * y // self._multiprocessors)
        if count < 2:
            return _UNCUT
        return [range(x * i // count, x * (i + 1) // count) for i in range(count)]

    def _seconds_per_iteration(self, extents: Extents) -> list[float]:
        nbytes = np.array(extents.nbytes, np.float64)[self._buffers]
        moved = np.bincount(self._users, nbytes, len(self._barriers))
        seconds: list[float] = (moved / self._byte_rate + _LAUNCH_SECONDS).tolist()
        for position, operations in extents.operations.items():
            iterations = extents.iterations.get(position) or 1
            seconds[position] += operations / iterations / self._operation_rate
        return seconds
