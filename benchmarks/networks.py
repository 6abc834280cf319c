"""Time networks that no kernel was tuned on: NumPy arrays in, a fresh NumPy array out.

    python -m benchmarks.networks OUT.json [NAME ...]

`ms` is the median of `Session.run` with default settings, and `cli_ms` that of `onnx2gpu bench`.
PyTorch is a CUDA graph, not compiled, and `speedup` is its time over ours. Errors are against ONNX
Runtime's CPU. `cli_error` is that of what `onnx2gpu run` writes.
"""

import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
from click.testing import CliRunner

import onnx2gpu
from benchmarks import measuring, subjects
from benchmarks.measuring import Row, relative_error, warm_seconds
from onnx2gpu import cli
from onnx2gpu.model import Precision


def _arguments(path: Path, precision: Precision) -> list[str]:
    return [str(path), "--input", str(path.with_suffix(".npz")), "--precision", precision]


def run_command(written: Future[Path], precision: Precision) -> float:
    """The error of `onnx2gpu run`. This also fills the cache of pipelines."""
    path = written.result()
    output = path.with_suffix(f".{precision}.npy")
    measuring.command("onnx2gpu", "run", *_arguments(path, precision), "--output", output)
    return relative_error(np.load(output), subjects.read(path)[1])


def measure_ours(row: Row, path: Path, precision: Precision) -> None:
    feed, want = subjects.read(path)
    with onnx2gpu.Session(path, precision=precision) as session:
        row["ms"] = 1e3 * warm_seconds(partial(session.run, None, feed))
        row["error"] = relative_error(session.run(None, feed)[0], want)
        row["dispatches"] = len(session.profile(feed, repeats=0).dispatches)
    # In this process, where the device is open and at its full clock.
    words = ["bench", *_arguments(path, precision), "--seconds", "0.05", "--json"]
    report = CliRunner().invoke(cli.main, words, catch_exceptions=False)
    row["cli_ms"] = 1e3 * json.loads(report.stdout)["latency_seconds"]["p50"]


def measure_torch(row: Row, path: Path, precision: Precision, device: str) -> None:
    import torch  # Not at the top, where each worker would import it.

    from benchmarks.torch_engine import network_call

    feed, want = subjects.read(path)
    net = torch.load(path.with_suffix(".pt"), weights_only=False)  # Our own file.
    call = network_call(net, list(feed.values()), precision == "fp16", device=device)
    row["torch_ms"] = 1e3 * warm_seconds(call)
    row.update(speedup=row["torch_ms"] / row["ms"], torch_error=relative_error(call(), want))


@click.command(help=__doc__)
@measuring.out_argument
@click.argument("names", nargs=-1, type=click.Choice(subjects.NAMES))
@measuring.precision_option("fp32", "fp16")
@measuring.torch_device_option
def main(
    out: Path, names: Sequence[str], precisions: Sequence[Precision], torch_device: str
) -> None:
    table, names = measuring.Table(out), names or subjects.NAMES
    jobs = [(name, precision) for name in names for precision in precisions]
    with tempfile.TemporaryDirectory() as folder:
        with measuring.processes(len(names)) as pool, ThreadPoolExecutor(len(jobs)) as threads:
            paths = {name: pool.submit(subjects.write, name, Path(folder)) for name in names}
            errors = {job: threads.submit(run_command, paths[job[0]], job[1]) for job in jobs}
        for name, precision in jobs:
            with table.row(f"{name} {precision}") as row:
                row["cli_error"] = errors[name, precision].result()
                measure_ours(row, paths[name].result(), precision)
                if name not in subjects.TRAINED:
                    measure_torch(row, paths[name].result(), precision, torch_device)


if __name__ == "__main__":
    main()
