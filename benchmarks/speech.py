"""Measure the host's share of a call whose sizes depend on data: the piper voice on new sentences.

    python -m benchmarks.speech OUT.json

`host_ms` is the median call less its time in submitting and waiting, so any device will do.
"""

from pathlib import Path

import click
import numpy as np

import onnx2gpu
from benchmarks import measuring
from benchmarks.measuring import Feed, relative_error, seconds_of
from models import real_models
from onnx2gpu_runtime.vulkan.commands import Stream

WARM_UP = 3


def sentences() -> list[Feed]:
    """The beginnings of one sentence, each of another length."""
    whole = real_models.feeds("piper")[0]
    lengths = np.random.default_rng(0).permutation(np.arange(65, whole["input"].shape[1], 2))
    return [whole | {"input": whole["input"][:, :n], "input_lengths": n[None]} for n in lengths]


@click.command(help=__doc__)
@measuring.out_argument
def main(out: Path) -> None:
    waits: list[float] = []
    run = Stream.run
    Stream.run = lambda *arguments: waits.append(seconds_of(run, *arguments))
    path, feeds, host_seconds = real_models.path("piper"), sentences(), []
    with measuring.Table(out).row("piper") as row, onnx2gpu.Session(path) as session:
        for feed in feeds:
            waits.clear()
            host_seconds.append(seconds_of(session.run, None, feed) - sum(waits))
        timed = 1e3 * np.array(host_seconds[WARM_UP:])
        row.update(sentences=len(timed), host_ms=np.median(timed), worst_ms=timed.max())
        (want,) = measuring.oracle(path, feeds[:1])
        row["error"] = relative_error(session.run(None, feeds[0])[0], want)


if __name__ == "__main__":
    main()
