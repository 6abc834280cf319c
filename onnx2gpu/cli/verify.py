"""`onnx2gpu verify`."""

import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnx2gpu
from onnx2gpu.cli.bisection import Bisection
from onnx2gpu.cli.output import print_json, print_line, print_table, progress
from onnx2gpu.cli.reference import Reference
from onnx2gpu.cli.samples import feed_shapes, feed_text, sample_feed
from onnx2gpu.conversion import load_model
from onnx2gpu.execution.feeds import checked
from onnx2gpu.files import read_file
from onnx2gpu.model import Port, Precision
from onnx2gpu.model.formats import HEAD_LENGTH, is_safetensors
from onnx2gpu.session import Session
from onnx2gpu_runtime.errors import Error, InputError

logger = logging.getLogger("onnx2gpu")

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2}


def verify(
    model: Path,
    inputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    tolerance: float | None,
    device: int | None,
    precision: Precision | None,
    tune: bool,
    as_json: bool,
) -> None:
    if is_safetensors(read_file(model, HEAD_LENGTH)):
        raise InputError("ONNX Runtime cannot read a model.bin: verify the ONNX model instead")
    open_session = partial(Session, device=device, precision=precision, tune=tune)
    with progress(f"Verifying {model}") as show_state:
        loaded = load_model(model)
        feed, expected = _feed_and_outputs(model, loaded.inputs, inputs, shapes)
        with open_session(loaded) as session:
            results = session.run(None, feed)
            described = asdict(session.device)
        has_halves = any("float16" in port.dtype.name for port in loaded.outputs)
        limit = TOLERANCES["fp16" if has_halves else session.precision]
        limit = limit if tolerance is None else tolerance
        names = [port.name for port in loaded.outputs]
        errors = dict(zip(names, map(difference, results, expected), strict=True))
        wrong = [name for name, error in errors.items() if error > limit]

        def is_wrong(cut: onnx.ModelProto) -> bool:
            last = cut.graph.node[-1]
            show_state(f"Looking for the first difference: {last.name or last.op_type}")
            wanted = Reference(cut).run(feed)
            _declare_outputs(cut, wanted)
            return difference(open_session(cut).run(None, feed), wanted) > limit

        first = _first_difference(model, wrong[0], is_wrong) if wrong else None

    report = {
        "passed": not wrong,
        "version": onnx2gpu.__version__,
        "device": described,
        "precision": session.precision,
        "shapes": feed_shapes(feed),
        "tolerance": limit,
        "errors": {name: None if math.isinf(error) else error for name, error in errors.items()},
        "first_difference": first,
    }
    (print_json if as_json else _print_report)(report)
    if wrong:
        sys.exit(1)


def _feed_and_outputs(
    model: Path, ports: Sequence[Port], inputs: Sequence[str], shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Any], list[Any]]:
    reference = Reference(model)

    def as_declared(feed: Mapping[str, Any]) -> dict[str, Any]:
        return {**feed, **{port.name: checked(port, feed[port.name]) for port in ports}}

    def accepts(feed: Mapping[str, Any]) -> bool:
        return _runs_to_finite(reference, as_declared(feed))

    feed = as_declared(sample_feed(ports, inputs, shapes, accepts))
    return feed, reference.run(feed)


def _first_difference(
    model: Path, output: str, is_wrong: Callable[[onnx.ModelProto], bool]
) -> dict[str, str] | None:
    try:
        node = Bisection(onnx.load(model, "protobuf")).first_wrong(output, is_wrong)
    except (Error, onnx.checker.ValidationError) as error:
        logger.warning("Cannot tell where the difference begins: %s", error)
        return None
    return {"node": node.name or node.output[0], "operator": node.op_type} if node else None


def _runs_to_finite(reference: Reference, feed: Mapping[str, Any]) -> bool:
    try:
        results = reference.run(feed)
    except InputError:
        return False
    return all(np.isfinite(x).all() for x in results if isinstance(x, np.ndarray))


def difference(got: Any, want: Any) -> float:
    """The relative L2 error. Infinite if shapes, types, integers, infinities or NaNs differ."""
    if isinstance(got, list) and isinstance(want, list) and len(got) == len(want):
        return max(map(difference, got, want), default=0)
    if not (isinstance(got, np.ndarray) and isinstance(want, np.ndarray)):
        return 0 if got is want else math.inf
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    if want.dtype.kind != "f":
        return 0 if np.array_equal(got, want) else math.inf
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    # Scaled so that no square overflows. Against zeros, the error is absolute.
    scale = np.abs(want).max(initial=0) or 1
    return float(np.linalg.norm(got / scale - want / scale) / (np.linalg.norm(want / scale) or 1))


def _declare_outputs(model: onnx.ModelProto, values: Sequence[Any]) -> None:
    for output, value in zip(model.graph.output, values, strict=True):
        declared = output.type
        if isinstance(value, list):
            declared, value = declared.sequence_type.elem_type, next(iter(value), None)
        dtype = np.dtype(np.float32) if value is None else value.dtype
        declared.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)


def _print_report(report: Any) -> None:
    device, limit = report["device"], report["tolerance"]
    print_line(f"{feed_text(report['shapes'])} in {report['precision']}")
    print_line(f"onnx2gpu {report['version']} on {device['name']}, {device['driver']}")
    rows = [
        (name, "mismatch" if error is None else f"{error:.1e}")
        for name, error in report["errors"].items()
    ]
    print_table(["Output", "Relative error"], rows, numbers=["Relative error"])
    verdict = "Passed: within" if report["passed"] else "Failed: not within"
    print_line(f"{verdict} {limit:g} of ONNX Runtime.")
    if first := report["first_difference"]:
        print_line(f"The difference begins at node {first['node']!r} ({first['operator']}).")
