"""Measure what changing shapes cost, for the PP-OCR recogniser and a MiniLM-sized encoder.

    python -m benchmarks.shapes OUT.json

Shapes come in a seeded random order: widths of 100 to 1,500 in batches of 1 to 6, and lengths of 4
to 512. The encoder has batches of 2 to 4 only in the memory row, to make enough distinct shapes.

new: after the warm-up, the median first call on a shape, against a repeated one.

pinned: a repeated shape, against the model converted for that shape alone.

memory: MB after each fifth of the shapes. `device_mb` is all that is held through Vulkan.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import click
import numpy as np

import onnx2gpu
from benchmarks import measuring, subjects
from benchmarks.measuring import Array, Feed, Row, Table, relative_error, seconds_of, warm_seconds
from models import real_models
from onnx2gpu.model import Precision
from onnx2gpu_runtime.devices.device import open_device

Shape = tuple[int, int]
"""A batch and a length."""


@dataclass(frozen=True)
class Subject:
    feed: Callable[[int, int], Feed]
    shapes: Sequence[Shape]
    pinned: Sequence[Shape]


@cache
def _line() -> Array:
    return real_models.feeds("ppocr_rec")[0]["x"]


def _lines(batch: int, width: int) -> Feed:
    return {"x": np.tile(_line(), -(-width // _line().shape[3]))[..., :width].repeat(batch, 0)}


def _shuffled(batches: range, lengths: range) -> list[Shape]:
    shapes = [(batch, length) for batch in batches for length in lengths]
    return [shapes[i] for i in np.random.default_rng(0).permutation(len(shapes))]


_LENGTHS = range(4, 513)
SUBJECTS = {
    "ppocr_rec": Subject(_lines, _shuffled(range(1, 7), range(100, 1501)), [(1, 320), (4, 900)]),
    "encoder": Subject(
        subjects.tokens,
        _shuffled(range(1, 2), _LENGTHS) + _shuffled(range(2, 5), _LENGTHS),
        [(1, 24), (1, 384)],
    ),
}


def _error(session: onnx2gpu.Session, path: Path, feed: Feed) -> float:
    return relative_error(session.run(None, feed)[0], measuring.oracle(path, [feed])[0])


def measure_new(row: Row, session: onnx2gpu.Session, seen: Feed, feeds: Sequence[Feed]) -> None:
    pipelines, new, repeated, built = open_device().pipelines, [], [], []
    for feed in feeds:
        measuring.warm_up(partial(session.run, None, seen))
        before = pipelines.built
        times = [1e3 * seconds_of(session.run, None, feed) for _ in range(4)]
        new.append(times[0])
        repeated.append(np.median(times[1:]))
        built.append(pipelines.built > before)
    row.update(new_ms=np.median(new), repeated_ms=np.median(repeated))
    row.update(extra_ms=np.median(np.subtract(new, repeated)), worst_ms=max(new))
    row["share_without_pipelines"] = 1 - np.mean(built)


def measure_pinned(row: Row, session: onnx2gpu.Session, path: Path, feed: Feed) -> None:
    pinned = onnx2gpu.convert(path, shapes={name: x.shape for name, x in feed.items()})
    with onnx2gpu.Session(pinned, precision=session.precision) as fixed:
        row["pinned_ms"] = 1e3 * warm_seconds(partial(fixed.run, None, feed))
        row["open_ms"] = 1e3 * warm_seconds(partial(session.run, None, feed))
        row["open_over_pinned"] = row["open_ms"] / row["pinned_ms"]
        (want,) = measuring.oracle(path, [feed])
        row["error"] = max(relative_error(s.run(None, feed)[0], want) for s in (fixed, session))


def measure_memory(row: Row, session: onnx2gpu.Session, subject: Subject, count: int) -> None:
    row.update(shapes=count, host_mb=[], device_mb=[])
    for part in np.array_split(subject.shapes[:count], 5):
        for shape in part.tolist():
            session.run(None, subject.feed(*shape))
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        row["host_mb"].append(pages * os.sysconf("SC_PAGESIZE") / 1e6)
        row["device_mb"].append(open_device().allocated_bytes / 1e6)
    profile = session.profile(subject.feed(*subject.shapes[0]), repeats=0)
    row["weights_mb"] = profile.weight_bytes / 1e6


def measure(table: Table, path: Path, precision: Precision, counts: tuple[int, int, int]) -> None:
    subject, name = SUBJECTS[path.stem], f"{path.stem} {precision}"
    warm_up, new, distinct = counts
    feeds = [subject.feed(*shape) for shape in subject.shapes[: warm_up + new]]
    with onnx2gpu.Session(path, precision=precision) as session:
        with table.row(f"{name} new") as row:
            row["warm_up_s"] = sum(seconds_of(session.run, None, x) for x in feeds[:warm_up])
            measure_new(row, session, feeds[0], feeds[warm_up:])
            row["error"] = _error(session, path, feeds[-1])
        for batch, length in subject.pinned:
            with table.row(f"{name} pinned {batch}x{length}") as row:
                measure_pinned(row, session, path, subject.feed(batch, length))
        with table.row(f"{name} memory") as row:
            measure_memory(row, session, subject, distinct)
            row["file_mb"] = path.stat().st_size / 1e6


@click.command(help=__doc__)
@measuring.out_argument
@click.argument("names", nargs=-1, type=click.Choice(list(SUBJECTS)))
@measuring.precision_option("fp32")
@click.option("--warm-up", type=click.IntRange(min=1), default=20, show_default=True)
@click.option("--new", type=click.IntRange(min=1), default=100, show_default=True)
@click.option("--distinct", type=click.IntRange(5, 2036), default=2000, show_default=True)
def main(
    out: Path,
    names: Sequence[str],
    precisions: Sequence[Precision],
    warm_up: int,
    new: int,
    distinct: int,
) -> None:
    table = Table(out)
    with tempfile.TemporaryDirectory() as folder, measuring.processes(2) as pool:
        # The encoder is exported while the recogniser warms up.
        paths = {n: pool.submit(subjects.write, n, Path(folder)) for n in names or SUBJECTS}
        for name, path in paths.items():
            if problem := path.exception():
                with table.row(name):
                    raise problem
                continue
            for precision in precisions:
                measure(table, path.result(), precision, (warm_up, new, distinct))


if __name__ == "__main__":
    main()
