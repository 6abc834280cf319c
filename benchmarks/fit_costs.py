"""Fits the rates of the planner's cost models to a device.

    python -m benchmarks.fit_costs sample SAMPLES_DIR [ZOO_NAME[:BATCH] | MODEL.onnx ...]
    python -m benchmarks.fit_costs fit SAMPLES_DIR

`sample` times random candidates of every kernel inside whole networks. `fit` needs no
device, and prints the rates for a file in `onnx2gpu/targets/`.
"""

import fcntl
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import onnx2gpu
from benchmarks.measuring import Array, processes
from models import zoo_graphs
from onnx2gpu.execution import tuning
from onnx2gpu.planner import tiling
from onnx2gpu.planner.costs import attention as attention_costs
from onnx2gpu.planner.costs import convolution as convolution_costs
from onnx2gpu.planner.costs import decode as decode_costs
from onnx2gpu.planner.costs import fma_attention as fma_attention_costs
from onnx2gpu.planner.costs import matmul as tile_costs
from onnx2gpu.planner.costs import matvec as matvec_costs
from onnx2gpu.planner.costs import occupancy
from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.costs import reduce as reduce_costs
from onnx2gpu.planner.costs import window as window_costs
from onnx2gpu.targets import target_for
from onnx2gpu_runtime.devices.device import open_device

TYPICAL_RANK = 30
"""Candidates are drawn mostly from this many that the present rates put first."""
PULL_TO_PRESENT_RATES = 0.1
TIE = 0.02
"""Of predictions this close, either may come first on a similar problem."""
STEP_LENGTHS = (0.4, 0.2, 0.2, 0.1, 0.1, 0.1, 0.2, 0.1, 0.05, 0.05)

Timings = dict[Any, dict[Any, list[float]]]
"""Seconds by problem and candidate."""


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("specs", nargs=-1)
@click.option("--engine", "engines", multiple=True, default=["fp16", "fp32", "fma"])
@click.option("--rounds", default=8)
def sample(folder: Path, specs: Sequence[str], engines: Sequence[str], rounds: int) -> None:
    folder.mkdir(exist_ok=True)
    jobs = [
        (spec, engine)
        for engine in engines
        for spec in specs or zoo_graphs.NAMES + zoo_graphs.BATCHED + zoo_graphs.HEAVY
    ]
    with processes(len(jobs)) as pool:
        samples = [s for found in pool.map(partial(_sample, folder, rounds), jobs) for s in found]
    found = onnx2gpu.devices()[0].capabilities
    (folder / f"{len(list(folder.iterdir()))}.pickle").write_bytes(pickle.dumps((found, samples)))


def _sample(folder: Path, rounds: int, job: tuple[str, str]) -> list[tuple[Any, Any, float]]:
    """Stands in for the tuner of a session. Processes build side by side, and time in turn."""
    (spec, engine), device, samples = job, open_device(), []
    occupancy.CANDIDATES, patch_costs.WORTHWHILE = 10 * TYPICAL_RANK, 1.5

    def draw(candidates: Sequence[Any]) -> str:
        rank = random.expovariate(1 / min(TYPICAL_RANK, len(candidates) / 2))
        return repr(candidates[int(rank) % len(candidates)])

    if engine == "fma":
        device.capabilities = replace(device.capabilities, matrix=None)

    def tune(tuner: tuning.Tuner, plan: tuning.Planner, workspace: Any) -> tuning.Tuned:
        choices = list(filter(None, plan({}).choices))
        trials = [{}, *({c.key: draw(c.candidates) for c in choices} for _ in range(rounds))]
        loaded = tuner.load(plan, trials)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            timed = tuner.measure(loaded, workspace)
        samples.extend((choice.problem, choice.taken, seconds) for choice, seconds in timed)
        return {}

    tuning.Tuner.tune = tune
    tiling.with_siblings = list  # Each kernel is timed alone.
    model = spec if spec.endswith(".onnx") else zoo_graphs.load(spec)
    with onnx2gpu.Session(model, precision=engine.replace("fma", "fp32"), tune=True) as session:
        ports = session.get_inputs()
        session._executor.segments.compiler.observer = lambda _: None  # so that it compiles
        session.run(None, {port.name: np.ones(port.shape, np.int8) for port in ports})
    print(spec, engine, len(samples), flush=True)
    return samples


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--clock", default=1.98e9, help="The device's, in hertz.")
def fit(folder: Path, clock: float) -> None:
    timings: Timings = defaultdict(lambda: defaultdict(list))
    for path in folder.glob("*.pickle"):
        capabilities, samples = pickle.loads(path.read_bytes())
        target = target_for(capabilities)
        for problem, candidate, seconds in samples:
            timings[problem][candidate].append(seconds * clock)

    def one_by_one(module: Any) -> Callable[..., Any]:
        return lambda problem, options: (
            lambda rates: [module.cycles(problem, x, target, rates) for x in options]
        )

    def tabulated(module: Any) -> Callable[..., Any]:
        return lambda problem, tiles: partial(
            module.cycles,
            problem,
            module.tabulate(tiles),
            np.array([x.splits for x in tiles]),
            target,
        )

    def patched(problem: Any, options: list[Any]) -> Callable[[Any], Array]:
        table = tile_costs.tabulate([option.tile for option in options])
        shapes = np.array([(*option.blocks, option.height) for option in options]).T
        return partial(patch_costs.cycles, problem, table, shapes, target)

    for module, name, present, model in (
        (window_costs, "window", target.window, one_by_one(window_costs)),
        (reduce_costs, "reduce", target.reduce, one_by_one(reduce_costs)),
        *(
            (tile_costs, f"matmul.{k}", rates, tabulated(tile_costs))
            for k, rates in target.matmul.items()
        ),
        (convolution_costs, "convolution", target.convolution, tabulated(convolution_costs)),
        (attention_costs, "attention", target.attention, one_by_one(attention_costs)),
        (matvec_costs, "matvec", target.matvec, one_by_one(matvec_costs)),
        (decode_costs, "decode", target.decode, one_by_one(decode_costs)),
        (
            fma_attention_costs,
            "fma_attention",
            target.fma_attention,
            one_by_one(fma_attention_costs),
        ),
        (patch_costs, "patch", target.patch, patched),
    ):
        own = {p: t for p, t in timings.items() if type(p) is module.Problem}
        if module is tile_costs:
            own = {p: t for p, t in own.items() if name == f"matmul.{p.engine.name}"}
        if own:
            print(f"[{name}]")
            for rate, value in _fitted(present, own, model)._asdict().items():
                print(f"{rate} = {value}")


def _fitted(present: Any, timings: Timings, model: Callable[..., Any]) -> Any:
    """What counts is the order within a problem, and most of all among its fast candidates."""
    predictors = [model(problem, list(times)) for problem, times in timings.items()]
    measured = [np.array([np.median(t) for t in times.values()]) for times in timings.values()]
    start = np.log(present)

    def loss(logs: Array) -> float:
        rates, total = (
            type(present)(*np.exp(logs)),
            PULL_TO_PRESENT_RATES * np.sum((logs - start) ** 2),
        )
        for predict, times in zip(predictors, measured, strict=True):
            predicted, slowness = np.log(predict(rates)), np.log(times / times.min())
            errors, weights = predicted - np.log(times), np.exp(-3 * slowness)
            errors -= 0.6 * np.average(errors, weights=weights)
            chances = np.exp((predicted.min() - predicted) / TIE)
            total += np.average(slowness, weights=chances) + np.average(
                abs(errors), weights=weights
            )
        return float(total)

    def regret(rates: Any) -> float:
        pairs = zip(predictors, measured, strict=True)
        return float(np.mean([t[np.argmin(predict(rates))] / t.min() for predict, t in pairs]))

    # One rate at a time, since the models jump wherever one more workgroup fits.
    logs, least = start, loss(start)
    for length in STEP_LENGTHS:
        for step in length * np.concatenate([np.eye(len(logs)), -np.eye(len(logs))]):
            while (tried := loss(logs + step)) < least:
                logs, least = logs + step, tried
    fitted = type(present)(*(float(f"{rate:.3g}") for rate in np.exp(logs)))
    print(f"# first choice over the best timed: {regret(present):.3f}, now {regret(fitted):.3f}")
    return fitted


if __name__ == "__main__":
    main()
