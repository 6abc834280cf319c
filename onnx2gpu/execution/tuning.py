"""Times the candidates for each kernel on the device, and remembers the winners."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from onnx2gpu.execution.segment import Prepared
from onnx2gpu.planner.kernel import Choice, Options
from onnx2gpu_runtime import cache
from onnx2gpu_runtime.device import Device
from onnx2gpu_runtime.program import Program
from onnx2gpu_runtime.weights import Weights
from onnx2gpu_runtime.workspace import Workspace

logger = logging.getLogger("onnx2gpu")

ROUNDS = 12
"""Each runs the whole segment, with every kernel on its next candidate."""
REPEATS = 9


class Tuner:
    def __init__(self, device: Device, weights: Weights) -> None:
        self._device, self._weights = device, weights

    def tune(
        self, plan: Callable[[Options], Prepared], options: Options, workspace: Workspace
    ) -> Prepared:
        """Plan with the fastest candidates, timing those that no earlier run has."""
        kernels = plan(options)[0].blueprint.kernels
        choices = {kernel.choice.key: kernel.choice for kernel in kernels if kernel.choice}
        winners = {key: winner for key in choices if (winner := self._stored(key))}
        untried = {key: choice for key, choice in choices.items() if key not in winners}
        fastest = dict.fromkeys(untried, math.inf)
        rounds = min(ROUNDS, max((len(c.candidates) for c in untried.values()), default=0))
        for number in range(rounds):
            logger.info("Tuning %d kernels: round %d of %d", len(untried), number + 1, rounds)
            trial = {key: _candidate(choice, number) for key, choice in untried.items()}
            times = self.time(plan(replace(options, tuned=winners | trial)), workspace)
            for key in untried:
                if times[key] < fastest[key]:
                    fastest[key], winners[key] = times[key], trial[key]
        for key in untried:
            cache.write("tuning", self._device.identity + key, json.dumps(winners[key]).encode())
        return plan(replace(options, tuned=winners))

    def time(self, planned: Prepared, workspace: Workspace) -> Mapping[str, float]:
        """Seconds by choice, measured among the other kernels so that caches are as in a call."""
        segment, numbers, arrays = planned
        program = Program(self._device, segment.blueprint.plan, self._weights)
        inputs = [arrays[place] for place in segment.input_places]
        seconds = workspace.profile(program, numbers.extents, inputs, REPEATS)
        totals: dict[str, float] = defaultdict(float)
        for kernel, duration in zip(segment.blueprint.kernels, seconds, strict=True):
            if kernel.choice:
                totals[kernel.choice.key] += duration
        return totals

    def _stored(self, key: str) -> str | None:
        data = cache.read("tuning", self._device.identity + key)
        return None if data is None else str(json.loads(data))


def _candidate(choice: Choice, number: int) -> str:
    return repr(choice.candidates[min(number, len(choice.candidates) - 1)])
