"""Times the candidates for each kernel on the device, and remembers the winners."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from onnx2gpu.execution.values import Data
from onnx2gpu.planner.spec import Choice
from onnx2gpu_runtime import cache
from onnx2gpu_runtime.devices.device import Device
from onnx2gpu_runtime.plan import Extents, Plan
from onnx2gpu_runtime.running.program import Program
from onnx2gpu_runtime.running.weights import Weights
from onnx2gpu_runtime.running.workspace import Workspace

logger = logging.getLogger("onnx2gpu")

ROUNDS = 12
"""Each runs the whole segment, with every kernel on its next candidate."""
REPEATS = 7
PASSES = 3
"""Over all rounds. The quickest counts, as a GPU's clock may still be rising in the first."""


class Candidate(NamedTuple):
    """A segment as planned with some tiles, and a call to time it on."""

    plan: Plan
    extents: Extents
    inputs: Sequence[Data]
    choices: Sequence[Choice | None]
    """For each dispatch."""


Tuned = dict[str, str]
"""As `Options.tuned`."""
Planner = Callable[[Tuned], Candidate]
Loaded = tuple[Candidate, Program]


class Tuner:
    def __init__(self, device: Device, weights: Weights) -> None:
        self._device, self._weights = device, weights

    def tune(self, plan: Planner, workspace: Workspace) -> Tuned:
        """The fastest tiles, after timing those that no earlier run has."""
        winners, untried = self._known(plan({}))
        if winners and untried:  # A tile can change what the next kernel reads, as of partial sums.
            winners, untried = self._known(plan(winners))
        rounds = min(ROUNDS, max((len(c.candidates) for c in untried.values()), default=0))
        trials = [
            winners | {key: _candidate(choice, number) for key, choice in untried.items()}
            for number in range(rounds)
        ]
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for choice, seconds in self.measure(self.load(plan, trials), workspace):
            samples[choice.key][repr(choice.taken)].append(seconds)
        for key in untried:
            means = {candidate: fmean(times) for candidate, times in samples[key].items()}
            winners[key] = min(means, key=means.__getitem__)
            cache.write("tuning", self._device.identity + key, winners[key].encode())
        return winners

    def load(self, plan: Planner, trials: Sequence[Tuned]) -> list[Loaded]:
        """Build every trial before timing any, so that the device never idles between two."""
        planned = []
        for number, trial in enumerate(trials, 1):
            logger.info("Tuning %d kernels: round %d of %d", len(trial), number, len(trials))
            planned.append(plan(trial))
        # All at once, which keeps every core busy. The programs then find them built.
        _built = self._device.pipelines.get([d.shader for x in planned for d in x.plan.dispatches])
        return [(x, Program(self._device, x.plan, self._weights)) for x in planned]

    def measure(self, trials: Sequence[Loaded], workspace: Workspace) -> list[tuple[Choice, float]]:
        """Seconds for each choice, among the other kernels so that caches are as in a call."""
        passes = [
            [workspace.profile(program, x.extents, x.inputs, REPEATS) for x, program in trials]
            for _ in range(PASSES)
        ]
        return [
            (choice, min(times))
            for (candidate, _), *timings in zip(trials, *passes, strict=True)
            for choice, *times in zip(candidate.choices, *timings, strict=True)
            if choice
        ]

    def winner(self, key: str) -> str | None:
        data = cache.read("tuning", self._device.identity + key)
        return None if data is None else data.decode()

    def _known(self, candidate: Candidate) -> tuple[Tuned, dict[str, Choice]]:
        """The stored winners of its kernels, and the choices that have none."""
        choices = {choice.key: choice for choice in candidate.choices if choice}
        winners = {key: winner for key in choices if (winner := self.winner(key))}
        return winners, {key: choice for key, choice in choices.items() if key not in winners}


def _candidate(choice: Choice, number: int) -> str:
    return repr(choice.candidates[min(number, len(choice.candidates) - 1)])
