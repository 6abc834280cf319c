"""Measure what watching for overflow costs in fp16, when nothing overflows.

    python -m benchmarks.overflow OUT.json [NAME[:BATCH] ...]

Each network of the zoo takes turns with a twin whose shaders never report one, so that drivers
drop the checks. Times are from a NumPy input to a new NumPy output, and errors are against ONNX
Runtime's CPU.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import click
import numpy as np

import onnx2gpu
from benchmarks import measuring
from benchmarks.measuring import Array, Feed
from models import zoo_graphs
from onnx2gpu.codegen.source import Source

_REPORT = "if (highest_rank >="
_TURNS, _TURN_SECONDS = 7, 0.015


def _open(spec: str) -> tuple[list[Callable[[], list[Array]]], Feed]:
    """Calls with the checks and without them."""
    model, render, edited = zoo_graphs.load(spec), Source.render, []

    def unchecked(*arguments: Any, **parameters: Any) -> str:
        text = render(*arguments, **parameters)
        edited.append(_REPORT in text)
        return text.replace(_REPORT, "if (false && highest_rank >=")

    calls = []
    for context in (nullcontext(), patch.object(Source, "render", unchecked)):
        with context:
            session = onnx2gpu.Session(model, precision="fp16")
            (port,) = session.get_inputs()
            feed = {port.name: np.random.default_rng(0).standard_normal(port.shape, np.float32)}
            calls.append(partial(session.run, None, feed))
            calls[-1]()
    assert any(edited), "the shaders no longer hold the text to replace"
    return calls, feed


def check(spec: str) -> float:
    """The error. This also fills the cache of pipelines."""
    (checked, _), feed = _open(spec)
    (want,) = measuring.oracle(zoo_graphs.load(spec).SerializeToString(), [feed])
    return measuring.relative_error(checked()[0], want)


@click.command(help=__doc__)
@measuring.out_argument
@click.argument("specs", nargs=-1)
def main(out: Path, specs: Sequence[str]) -> None:
    table, specs = measuring.Table(out), specs or zoo_graphs.NAMES + zoo_graphs.BATCHED
    with measuring.processes(len(specs)) as pool:
        errors = list(pool.map(check, specs))
    for spec, error in zip(specs, errors, strict=True):
        with table.row(spec) as row:
            calls, _ = _open(spec)
            measuring.warm_up(calls[0])
            turns = [
                [measuring.median_seconds(call, _TURN_SECONDS) for call in calls]
                for _ in range(_TURNS)
            ]
            cost = median(checked / unchecked - 1 for checked, unchecked in turns)
            row.update(ms=1e3 * median(t[0] for t in turns), cost_percent=100 * cost, error=error)


if __name__ == "__main__":
    main()
