"""`onnx2gpu bench`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from onnx2gpu.cli.arrays import Source
from onnx2gpu.cli.output import print_json, print_line, print_table, progress
from onnx2gpu.cli.samples import feed_shapes, feed_text, sample_feed
from onnx2gpu.cli.text import amount_text, names_text, time_text
from onnx2gpu.conversion import load_model_and_files
from onnx2gpu.execution.profiling import Timeline
from onnx2gpu.files import refuse_overwriting
from onnx2gpu.model import Precision
from onnx2gpu.session import Session

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_LEAST_CALLS = 3
_SLOWEST = 15


def bench(
    model: Path,
    inputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    seconds: float,
    profile: bool,
    trace: Path | None,
    device: int | None,
    precision: Precision | None,
    tune: bool,
    as_json: bool,
) -> None:
    trace = trace or (Path("trace.json") if profile else None)
    with progress(f"Compiling {model}") as show_state:
        loaded, model_files = load_model_and_files(model)
        feed = sample_feed(loaded.inputs, inputs, shapes)
        if trace:
            read = [Source.parse(text, list(feed)).path for text in inputs]
            refuse_overwriting(trace, *model_files, *read)
        session = Session(loaded, device, precision, tune)
        report = {
            "device": session.device.name,
            "precision": session.precision,
            "shapes": feed_shapes(feed),
            "first_call_seconds": _time_call(session, feed),
        }
        show_state(f"Timing {model}")
        report |= _latency(session, feed, seconds) | _throughput(session, feed, seconds)
        if trace:
            show_state(f"Profiling {model}")
            report |= _profile(session, feed, trace)
    if as_json:
        print_json(report)
        return
    _print_times(report)
    if trace:
        _print_profile(report)


def _repeated(feed: Mapping[str, Any], seconds: float) -> Iterator[Mapping[str, Any]]:
    deadline = time.perf_counter() + seconds
    yield from [feed] * _LEAST_CALLS
    while time.perf_counter() < deadline:
        yield feed


def _time_call(session: Session, feed: Mapping[str, Any]) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start


def _latency(session: Session, feed: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    times = [_time_call(session, same) for same in _repeated(feed, seconds)]
    return {
        "calls": len(times),
        "latency_seconds": {name: np.percentile(times, q) for name, q in _PERCENTILES.items()},
        "calls_per_second": len(times) / sum(times),
    }


def _throughput(session: Session, feed: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    def streamed_rate(duration: float) -> float:
        start = time.perf_counter()
        calls = sum(1 for _ in session.stream(_repeated(feed, duration), copy=False))
        return calls / (time.perf_counter() - start)

    streamed_rate(0)  # Calls that overlap first need memory of their own.
    return {"streamed_calls_per_second": streamed_rate(seconds)}


def _profile(session: Session, feed: Mapping[str, Any], trace: Path) -> dict[str, Any]:
    timeline, profile = Timeline(), session.profile(feed)
    timeline.add_dispatches(timeline.origin, profile)
    timeline.write(trace)
    return {"dispatches": [asdict(item) for item in profile.dispatches], "trace": str(trace)}


def _print_times(report: Mapping[str, Any]) -> None:
    latency = ", ".join(f"{name} {time_text(t)}" for name, t in report["latency_seconds"].items())
    print_line(f"{feed_text(report['shapes'])} in {report['precision']} on {report['device']}")
    print_line(f"First call: {time_text(report['first_call_seconds'])}")
    print_line(f"Latency:    {latency} ({report['calls']} calls)")
    print_line(
        f"Throughput: {report['calls_per_second']:,.1f} calls/s one at a time, "
        f"{report['streamed_calls_per_second']:,.1f} streamed"
    )


def _print_profile(report: Mapping[str, Any]) -> None:
    dispatches = sorted(report["dispatches"], key=lambda item: -item["seconds"])
    total = sum(item["seconds"] for item in dispatches)
    rows = [
        (
            time_text(item["seconds"]),
            f"{item['seconds'] / total:.1%}",
            amount_text(item["nbytes"], "B"),
            amount_text(item["nbytes"] / item["seconds"], "B/s"),
            amount_text(item["operations"]) if item["operations"] else "",
            amount_text(item["operations"] / item["seconds"], "/s") if item["operations"] else "",
            item["kernel"],
            names_text(item["nodes"]),
        )
        for item in dispatches[:_SLOWEST]
        if item["seconds"]
    ]
    headings = ["Time", "Share", "Bytes", "Bandwidth", "Operations", "Rate", "Kernel", "Nodes"]
    print_line()
    print_table(headings, rows, numbers=headings[:-2])
    print_line()
    print_line(f"All {len(dispatches)} dispatches, one after another, take {time_text(total)}.")
    print_line(f"Wrote {report['trace']}, which opens at https://ui.perfetto.dev")
