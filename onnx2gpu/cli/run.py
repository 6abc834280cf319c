"""`onnx2gpu run`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx2gpu.cli import arrays
from onnx2gpu.cli.arrays import SUFFIXES, Source, suffix_of
from onnx2gpu.cli.output import print_json, print_line, print_table, progress
from onnx2gpu.cli.text import shape_text
from onnx2gpu.conversion import load_model_and_files
from onnx2gpu.files import make_folder, refuse_overwriting
from onnx2gpu.model import Model, Precision
from onnx2gpu.session import Session
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.plan import Array

_SHOWN_VALUES = 4


@dataclass(frozen=True)
class _Job:
    """One call of the model."""

    sources: Sequence[Source]
    target: Path | None
    member: Path | None = None
    """Its file in the folder of inputs."""


class _FileSession(Session):
    """Remembers the files that its model came from, so that no output replaces one."""

    def _load(self, source: Any) -> Model:
        model, self.files = load_model_and_files(source)
        return model


def run(
    model: Path,
    inputs: Sequence[str],
    output: Path | None,
    only: Sequence[str],
    device: int | None,
    precision: Precision | None,
    tune: bool,
    as_json: bool,
) -> None:
    reports = []
    with progress(f"Running {model}") as show_state:
        session = _FileSession(model, device, precision, tune)
        input_names = [value.name for value in session.get_inputs()]
        output_names = list(only) or [value.name for value in session.get_outputs()]
        jobs = _jobs([Source.parse(text, input_names) for text in inputs], output, output_names)
        for job in jobs:
            if job.target:
                read = [source.path for source in job.sources if source.path.exists()]
                refuse_overwriting(job.target, *session.files, *read)

        results = session.stream(
            (arrays.read_feed(job.sources, input_names) for job in jobs), output_names, copy=False
        )
        for done, job in enumerate(jobs, 1):
            try:
                outputs = dict(arrays.flatten(output_names, next(results)))
            except InputError as error:
                raise InputError(f"{job.member}: {error}") if job.member else error from None
            if job.target:
                arrays.write(job.target, outputs)
            reports.append(_report(job, outputs, summarise=as_json or not job.target))
            show_state(f"Running {model}: {done} of {len(jobs)}")

    if as_json:
        print_json(reports)
    elif output:
        print_line(f"Wrote {len(jobs)} files in {output}" if jobs[0].member else f"Wrote {output}")
    else:
        _print_summaries(reports)


def _jobs(sources: Sequence[Source], output: Path | None, names: Sequence[str]) -> list[_Job]:
    folders = [source for source in sources if source.path.is_dir()]
    if len(folders) > 1:
        raise InputError("only one input can be a folder: put each call's inputs in an .npz file")
    if folders:
        shared = [source for source in sources if source not in folders]
        return _folder_jobs(folders[0], shared, output, ".npy" if len(names) == 1 else ".npz")
    if output and suffix_of(output) not in SUFFIXES:
        raise InputError(f"the output {str(output)!r} must end in .npy or .npz")
    if output and suffix_of(output) == ".npy":
        arrays.check_single(output, names)
    return [_Job(sources, output)]


def _folder_jobs(
    folder: Source, shared: Sequence[Source], output: Path | None, suffix: str
) -> list[_Job]:
    jobs: dict[str, _Job] = {}
    # On foreign disks and in archives, macOS puts a "._" file of attributes beside each file.
    members = {*folder.path.glob("*")} - {*folder.path.glob("._*")}
    for path in sorted(path for path in members if suffix_of(path) in SUFFIXES):
        if path.stem in jobs:
            raise InputError(f"{path.stem!r} is in {str(folder.path)!r} with two suffixes")
        target = output / f"{path.stem}{suffix}" if output else None
        jobs[path.stem] = _Job([replace(folder, path=path), *shared], target, path)
    if not jobs:
        raise InputError(f"there is no .npy or .npz file in {str(folder.path)!r}")
    if output:
        refuse_overwriting(output, folder.path)
        if suffix_of(output) in SUFFIXES:
            raise InputError("a folder of inputs needs a folder as its --output")
        make_folder(output)
    return list(jobs.values())


def _report(job: _Job, outputs: dict[str, Array], summarise: bool) -> dict[str, Any]:
    return {
        "input": str(job.member) if job.member else None,
        "output": str(job.target) if job.target else None,
        "arrays": [_summary(name, array) for name, array in outputs.items() if summarise],
    }


def _summary(name: str, array: Array) -> dict[str, Any]:
    """The statistics cover the finite values."""
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    return {
        "name": name,
        "shape": array.shape,
        "type": array.dtype.name,
        "min": finite.min() if finite.size else None,
        "mean": (finite / finite.size).sum() if finite.size else None,
        "max": finite.max() if finite.size else None,
        "not_finite": array.size - finite.size,
        "first": [str(value) for value in array.flat[:_SHOWN_VALUES]],
    }


def _print_summaries(reports: Sequence[dict[str, Any]]) -> None:
    rows = [
        [
            report["input"],
            summary["name"],
            shape_text(summary["shape"]),
            summary["type"],
            *("" if summary[k] is None else f"{summary[k]:.4g}" for k in ("min", "mean", "max")),
            _values_text(summary),
        ]
        for report in reports
        for summary in report["arrays"]
    ]
    headings = ["Input", "Output", "Shape", "Type", "Min", "Mean", "Max", "Values"]
    first = 0 if reports[0]["input"] else 1
    print_table(headings[first:], (row[first:] for row in rows), numbers=("Min", "Mean", "Max"))


def _values_text(summary: dict[str, Any]) -> str:
    more = " ..." if np.prod(summary["shape"]) > _SHOWN_VALUES else ""
    warning = f" ({summary['not_finite']} not finite)" if summary["not_finite"] else ""
    return " ".join(summary["first"]) + more + warning
