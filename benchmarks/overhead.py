"""Measure fixed costs: a call, and a whole process from model.bin to its first result.

    python -m benchmarks.overhead OUT.json [--model resnet50] [--no-tune]

"empty" starts without our cache or the driver's, and "warm" has what that run left. "compiled" has
only the driver's, so it shows our own share of "empty". "tuning" starts with no winners stored.
`extra_mb` is the peak host memory beyond that of a process that only opens the device. Errors are
against ONNX Runtime's CPU.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np

import onnx2gpu
from benchmarks import measuring, subjects
from benchmarks.measuring import Row, Table, relative_error
from onnx2gpu.model import Precision

_PROBE = "benchmarks.first_result"
_CACHES = ("ONNX2GPU_CACHE", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")


def _process(cache: Path, *arguments: object) -> Row:
    """A process's time, and the figures that it prints if it is the probe."""
    variables = {name: str(cache / name) for name in _CACHES}
    for folder in variables.values():
        Path(folder).mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    printed = measuring.command(*arguments, **variables)
    row = {"total_s": time.perf_counter() - start}
    return row | json.loads(printed) if arguments[0] == _PROBE else row


def measure_processes(table: Table, path: Path, precision: Precision, tune: bool) -> None:
    model, feed, out = path.with_suffix(".bin"), path.with_suffix(".npz"), path.with_name("y.npy")
    measuring.command("onnx2gpu", "convert", path, "--precision", precision)
    api, cli = (_PROBE, model, feed, out), ("onnx2gpu", "run", model, "--input", feed)
    cli += ("--output", out)
    runs = {
        "api empty": api,
        "api warm": api,
        "api compiled": api,
        "cli empty": cli,
        "cli warm": cli,
    }
    for name, arguments in (runs | {"api tuning": (*api, "tune")} if tune else runs).items():
        cache = path.parent / precision / name.split()[0]
        if name == "api compiled":
            shutil.rmtree(cache / "ONNX2GPU_CACHE")
        with table.row(f"{path.stem} {precision} {name}") as row:
            row.update(_process(cache, *arguments))
            row["error"] = relative_error(np.load(out), subjects.read(path)[1])
            if "peak_mb" in row:
                row["extra_mb"] = row.pop("peak_mb") - table.rows["device only"]["peak_mb"]
                row["weights_mb"] = model.stat().st_size / 1e6


def measure_call(row: Row) -> None:
    from onnx.parser import parse_model  # A child's peak memory is at least this process's.

    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[16] x) => (float[16] y)'
    model = parse_model(text + "{ y = Relu(x) }").SerializeToString()
    session, feed = onnx2gpu.Session(model), {"x": np.linspace(-1, 1, 16, dtype=np.float32)}
    row["us"] = 1e6 * measuring.warm_seconds(partial(session.run, None, feed), 0.3)
    row["error"] = relative_error(session.run(None, feed)[0], measuring.oracle(model, [feed])[0])


@click.command(help=__doc__)
@measuring.out_argument
@click.option("--model", default="resnet50", show_default=True)
@measuring.precision_option("fp32")
@click.option("--tune/--no-tune", default=True)
def main(out: Path, model: str, precisions: Sequence[Precision], tune: bool) -> None:
    table = Table(out)
    with tempfile.TemporaryDirectory() as folder:
        with measuring.processes(1) as pool:
            path = pool.submit(subjects.write, model, Path(folder)).result()
        with table.row("device only") as row:
            measuring.command(_PROBE)  # The first opening of a device also checks its matrix units.
            row.update(json.loads(measuring.command(_PROBE)))
        for precision in precisions:
            measure_processes(table, path, precision, tune)
    with table.row("one operator") as row:
        measure_call(row)


if __name__ == "__main__":
    main()
