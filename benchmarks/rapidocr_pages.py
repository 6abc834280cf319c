"""Time RapidOCR, unchanged, on ONNX Runtime's CPU provider and on onnx2gpu.

    python -m benchmarks.rapidocr_pages [--tune] [--pages 10]

Only the time inside `InferenceSession.run` counts. The timed pages differ in text and size from
each other and from those of the warm-up, and are then read again to show what new shapes cost.
"""

import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from PIL.Image import Image

from models.pages import page
from onnx2gpu import ort
from onnx2gpu.model import Precision

_MODELS = {
    "Det": "PP-OCRv6_det_small.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "Rec": "PP-OCRv6_rec_small.onnx",
}


@dataclass(frozen=True)
class Reading:
    """What one page gave."""

    seconds: float
    lines: Sequence[str]
    scores: Sequence[float]


def numbered_page(number: int) -> Image:
    return page(number, width=760 + 53 * number % 330, height=900 + 97 * number % 420)


def read_pages(pages: Sequence[Image], precision: Precision | None, tune: bool) -> list[Reading]:
    """Without a precision, this uses the real ONNX Runtime. It needs a process of its own."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if precision:
        ort.install(precision=precision, tune=tune)
    import onnxruntime
    import rapidocr

    times, run = [], onnxruntime.InferenceSession.run

    def timed_run(*arguments: Any) -> Any:
        start = time.perf_counter()
        outputs = run(*arguments)
        times.append(time.perf_counter() - start)
        return outputs

    onnxruntime.InferenceSession.run = timed_run
    # Given these paths, it downloads nothing.
    folder = Path(rapidocr.__file__).with_name("models")
    paths = {f"{stage}.model_path": str(folder / name) for stage, name in _MODELS.items()}
    reader = rapidocr.RapidOCR(params={**paths, "Global.log_level": "error"})
    readings = []
    for picture in pages:
        times.clear()
        result = reader(picture)
        readings.append(Reading(sum(times), result.txts or (), result.scores or ()))
    return readings


def read_in_new_process(
    pages: Sequence[Image], precision: Precision | None, tune: bool = False
) -> list[Reading]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(read_pages, pages, precision, tune).result()


def _agreement(ours: Sequence[Reading], theirs: Sequence[Reading]) -> str:
    gaps = [
        abs(our_score - their_score)
        for a, b in zip(ours, theirs, strict=True)
        for our_line, their_line, our_score, their_score in zip(
            a.lines, b.lines, a.scores, b.scores, strict=False
        )
        if our_line == their_line
    ]
    lines = sum(max(len(a.lines), len(b.lines)) for a, b in zip(ours, theirs, strict=True))
    return f"{len(gaps)} of {lines} lines the same, scores within {max(gaps, default=0):.1e}"


@click.command(help=__doc__.splitlines()[0])
@click.option("--pages", "count", type=click.IntRange(min=1), default=10, show_default=True)
@click.option("--warm-up", type=click.IntRange(min=0), default=5, show_default=True)
@click.option("--precision", "precisions", type=click.Choice(["fp32", "fp16"]), multiple=True)
@click.option("--tune", is_flag=True)
def main(count: int, warm_up: int, precisions: Sequence[Precision], tune: bool) -> None:
    pages = [numbered_page(number) for number in range(warm_up + count)]
    pages += pages[warm_up:]
    new = slice(warm_up, warm_up + count)
    # The CPU has no shapes to learn, so one page warms it up and it reads none twice.
    theirs = read_in_new_process([pages[0], *pages[new]], None)[1:]
    their_ms = 1e3 * sum(reading.seconds for reading in theirs)
    print(f"CPU: {their_ms:.1f} ms", flush=True)
    parts = {"new pages": new, "same pages again": slice(warm_up + count, None)}
    for precision in precisions or ("fp32", "fp16"):
        ours = read_in_new_process(pages, precision, tune)
        print(f"{precision}: {_agreement(ours[new], theirs)}")
        print(f"  warm-up: {sum(reading.seconds for reading in ours[:warm_up]):.1f} s")
        for name, part in parts.items():
            our_ms = [round(1e3 * reading.seconds, 1) for reading in ours[part]]
            print(
                f"  {name}: {sum(our_ms):.1f} ms, {their_ms / sum(our_ms):.1f}x. By page: {our_ms}"
            )


if __name__ == "__main__":
    main()
