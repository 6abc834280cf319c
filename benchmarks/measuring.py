"""What the benchmarks share: a clock, an error, and a table that is written as it grows."""

import json
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Row = dict[str, Any]

WARM_UP_SECONDS = 0.3
"""An idle H100 drops to a third of its clock, and needs this much load to come back."""
_PAUSE_SECONDS = 1.0
_LEAST_CALLS = 5

out_argument = click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
precision_option = click.option(
    "--precision",
    "precisions",
    type=click.Choice(["fp32", "fp16"]),
    multiple=True,
    default=["fp32", "fp16"],
    show_default=True,
)
torch_device_option = click.option(
    "--torch-device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    help="The CPU is only for trying the script out.",
)

_last_load = -math.inf


def warm_up(call: Callable[[], object]) -> None:
    """Call a few times, and for long enough to bring the clock back up if there was a pause."""
    global _last_load
    call()  # It may compile, which is a pause too.
    start = time.perf_counter()
    seconds = WARM_UP_SECONDS if start - _last_load > _PAUSE_SECONDS else 0.01
    while time.perf_counter() - start < seconds:
        call()
    _last_load = time.perf_counter()


def seconds_of(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], duration: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while len(times) < _LEAST_CALLS or time.perf_counter() < deadline:
        times.append(seconds_of(call))
    return float(np.median(times))


def warm_seconds(call: Callable[[], object], duration: float = 0.1) -> float:
    warm_up(call)
    return median_seconds(call, duration)


def relative_error(got: Array, want: Array) -> float:
    """In the L2 norm."""
    if got.size != want.size:
        raise ValueError(f"the result has the shape {got.shape}, not {want.shape}")
    difference = np.subtract(got.ravel(), want.ravel(), dtype=np.float32)
    return float(np.linalg.norm(difference) / np.linalg.norm(want.ravel()))


def oracle(model: Path | bytes, feeds: Sequence[Feed]) -> list[Array]:
    """The first output for each feed, from ONNX Runtime's CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return [session.run(None, feed)[0] for feed in feeds]


def resident_megabytes(peak: bool = False) -> float:
    """This process's host memory, on Linux."""
    if peak:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def processes(most: int) -> ProcessPoolExecutor:
    """A device builds the pipelines of one session at a time, so threads would only queue."""
    return ProcessPoolExecutor(min(most, os.cpu_count() or 1), multiprocessing.get_context("spawn"))


class Table:
    """Prints each row as it ends, and adds it to a JSON file of rows by name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: dict[str, Row] = json.loads(path.read_text()) if path.exists() else {}

    @contextmanager
    def row(self, name: str) -> Iterator[Row]:
        """A row to fill. A failure is recorded in it, and does not hide the other rows."""
        row: Row = {}
        try:
            yield row
        except Exception as error:
            row["failed"] = repr(error)[:300]
        self.rows[name] = {key: _rounded(value) for key, value in row.items()}
        print(f"{name:36} {_line(self.rows[name])}", flush=True)
        self._path.write_text(json.dumps(self.rows, indent=1) + "\n")


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _line(row: Mapping[str, Any]) -> str:
    def text(key: str, value: Any) -> str:
        return f"{value:.0e}" if key.endswith("error") else str(value)

    return " ".join(f"{key}={text(key, value)}" for key, value in row.items())
