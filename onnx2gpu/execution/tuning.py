"""Times the candidates for each kernel on the device, and remembers the winners."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from onnx2gpu.execution.segment import Prepared
from onnx2gpu.planner.kernel import Choice
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime import cache
from onnx2gpu_runtime.devices.device import Device
from onnx2gpu_runtime.running.program import Program
from onnx2gpu_runtime.running.weights import Weights
from onnx2gpu_runtime.running.workspace import Workspace

logger = logging.getLogger("onnx2gpu")

ROUNDS = 12
"""Each runs the whole segment, with every kernel on its next candidate."""
REPEATS = 7
PASSES = 3
"""Over all rounds. The quickest counts, as a GPU's clock may still be rising in the first."""

Planner = Callable[[Options], Prepared]
Loaded = tuple[Prepared, Program]
Trial = dict[str, str]
"""As `Options.tuned`."""


class Tuner:
    def __init__(self, device: Device, weights: Weights) -> None:
        self._device, self._weights = device, weights

    def tune(self, plan: Planner, options: Options, workspace: Workspace) -> Prepared:
        """Plan with the fastest candidates, timing those that no earlier run has."""
        kernels = plan(options)[0].blueprint.kernels
        choices = {kernel.choice.key: kernel.choice for kernel in kernels if kernel.choice}
        winners = {key: winner for key in choices if (winner := self._stored(key))}
        untried = {key: choice for key, choice in choices.items() if key not in winners}
        rounds = min(ROUNDS, max((len(c.candidates) for c in untried.values()), default=0))
        trials = [
            winners | {key: _candidate(choice, number) for key, choice in untried.items()}
            for number in range(rounds)
        ]
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for choice, seconds in self.measure(self.load(plan, options, trials), workspace):
            samples[choice.key][repr(choice.taken)].append(seconds)
        for key in untried:
            means = {candidate: fmean(times) for candidate, times in samples[key].items()}
            winners[key] = min(means, key=means.__getitem__)
            cache.write("tuning", self._device.identity + key, winners[key].encode())
        return plan(replace(options, tuned=winners))

    def load(self, plan: Planner, options: Options, trials: Sequence[Trial]) -> list[Loaded]:
        """Build every trial before timing any, so that the device never idles between two."""
        planned = []
        for number, trial in enumerate(trials, 1):
            logger.info("Tuning %d kernels: round %d of %d", len(trial), number, len(trials))
            planned.append(plan(replace(options, tuned=trial)))
        plans = [segment.blueprint.plan for segment, _, _ in planned]
        # All at once, which keeps every core busy. The programs then find them built.
        _built = self._device.pipelines.get([d.shader for p in plans for d in p.dispatches])
        programs = [Program(self._device, p, self._weights) for p in plans]
        return list(zip(planned, programs, strict=True))

    def measure(self, trials: Sequence[Loaded], workspace: Workspace) -> list[tuple[Choice, float]]:
        """Seconds for each choice, among the other kernels so that caches are as in a call."""

        def seconds(trial: Loaded) -> list[float]:
            (segment, numbers, values), program = trial
            inputs = [values[place] for place in segment.input_places]
            return workspace.profile(program, numbers.extents, inputs, REPEATS)

        passes = [list(map(seconds, trials)) for _ in range(PASSES)]
        return [
            (kernel.choice, min(times))
            for ((segment, _, _), _), *timings in zip(trials, *passes, strict=True)
            for kernel, *times in zip(segment.blueprint.kernels, *timings, strict=True)
            if kernel.choice
        ]

    def _stored(self, key: str) -> str | None:
        data = cache.read("tuning", self._device.identity + key)
        return None if data is None else data.decode()


def _candidate(choice: Choice, number: int) -> str:
    return repr(choice.candidates[min(number, len(choice.candidates) - 1)])
