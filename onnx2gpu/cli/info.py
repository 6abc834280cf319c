"""`onnx2gpu info`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnx2gpu.cli.output import print_json, print_line, print_table, progress
from onnx2gpu.cli.samples import feed_shapes, feed_text, sample_feed
from onnx2gpu.cli.text import amount_text, names_text, shape_text
from onnx2gpu.conversion import load_model
from onnx2gpu.model import Body, Model, Node, Precision
from onnx2gpu.session import Session, described
from onnx2gpu_runtime.errors import DeviceError, InputError

_SHOWN_NODES = 8


def info(
    model: Path,
    inputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    plan: bool,
    dump: Path | None,
    device: int | None,
    precision: Precision | None,
    as_json: bool,
) -> None:
    if dump and not plan:
        raise InputError("--dump writes the plan, so it cannot go with --no-plan")
    with progress(f"Reading {model}"):
        loaded = load_model(model)
    report = _model_report(loaded)
    if not as_json:
        _print_model(report)
    if plan:
        try:
            with progress(f"Planning {model}"):
                session = Session(loaded, device, precision)
                feed = sample_feed(loaded.inputs, inputs, shapes)
                if dump:
                    session.dump(feed, dump)
                report["plan"] = _plan_report(session, feed)
        except DeviceError as error:
            if device is not None or dump:
                raise
            report["no_plan"] = str(error)
    if as_json:
        print_json(report)
    elif "plan" in report:
        _print_plan(report["plan"])
    elif "no_plan" in report:
        print_line()
        print_line(f"The plan needs a device: {report['no_plan']}")


def _nodes(body: Body) -> Iterator[Node]:
    for node in body.nodes:
        yield node
        for attribute in node.attributes.values():
            if isinstance(attribute, Body):
                yield from _nodes(attribute)


def _model_report(model: Model) -> dict[str, Any]:
    weights = model.initializers.values()
    return {
        "inputs": [asdict(described(port)) for port in model.inputs],
        "outputs": [asdict(described(port)) for port in model.outputs],
        "operators": dict(Counter(node.operator for node in _nodes(model.body)).most_common()),
        "parameters": sum(math.prod(weight.shape) for weight in weights),
        "weight_bytes": sum(weight.data.nbytes for weight in weights),
        "precision": model.precision,
        "metadata": asdict(model.metadata),
    }


def _plan_report(session: Session, feed: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "device": session.device.name,
        "precision": session.precision,
        "shapes": feed_shapes(feed),
        **asdict(session.profile(feed, repeats=0)),
    }


def _print_model(report: Mapping[str, Any]) -> None:
    rows = [
        (role, value["name"], shape_text(value["shape"]), value["type"])
        for role in ("input", "output")
        for value in report[f"{role}s"]
    ]
    print_table(["Role", "Name", "Shape", "Type"], rows)
    counts = ", ".join(f"{count} {name}" for name, count in report["operators"].items())
    print_line()
    print_line(f"{sum(report['operators'].values())} nodes: {counts}")
    print_line(
        f"{amount_text(report['parameters'])} parameters in "
        f"{amount_text(report['weight_bytes'], 'B')}, {report['precision']} by default"
    )


def _print_plan(plan: Mapping[str, Any]) -> None:
    dispatches = plan["dispatches"]
    print_line()
    print_line(f"Plan for {feed_text(plan['shapes'])} in {plan['precision']} on {plan['device']}")
    rows = [
        (number, item["kernel"], _packing_text(item), names_text(item["nodes"], _SHOWN_NODES))
        for number, item in enumerate(dispatches)
    ]
    print_table(["#", "Kernel", "Packing", "Fused nodes"], rows, numbers=["#"])
    conversions = sum(" -> " in packing for _, _, packing, _ in rows)
    print_line()
    print_line(
        f"Dispatches: {len(dispatches)}, of which {conversions} also convert packing. "
        f"Submissions: {plan['submissions']}."
    )
    print_line(
        f"Device memory: {amount_text(plan['weight_bytes'], 'B')} of weights, "
        f"{amount_text(plan['scratch_bytes'], 'B')} of activations."
    )


def _packing_text(dispatch: Mapping[str, Any]) -> str:
    reads, writes = ", ".join(dispatch["reads"]), ", ".join(dispatch["writes"])
    return writes if reads in ("", writes) else f"{reads} -> {writes}"
