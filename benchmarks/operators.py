"""Time single operators on the device, against PyTorch.

    python -m benchmarks.operators OUT.json [--rows REGEX] [--precision fp16]

Inputs and outputs stay on the device, in ONNX's layout and the row's precision. Our time is the
sum of the dispatches' timestamps, barriers included. PyTorch's is that of a CUDA graph. `speedup`
is its time over ours. The 256 MB rows are float32 only, and `of_copy` is their bandwidth as a
fraction of that of PyTorch's copy. Errors are against ONNX Runtime's CPU in float32.
"""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from string import ascii_lowercase

import click
import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper, parser

import onnx2gpu
from benchmarks import measuring
from benchmarks.measuring import Array, Feed, Row, relative_error
from benchmarks.operator_cases import BANDWIDTH, CASES, HUGE, Case, Random
from benchmarks.torch_engine import device_seconds
from onnx2gpu.model import Precision

_PERIOD = 1_000_003
"""Larger tensors repeat their numbers, which is quick. A prime keeps their rows different."""
_SAMPLES = 100_000


def _array(operand: Random | Array, seed: int, precision: Precision) -> Array:
    if not isinstance(operand, Random):
        return operand
    rng, count = np.random.default_rng(seed), min(_PERIOD, int(np.prod(operand.shape)))
    if operand.below:
        return np.resize(rng.integers(0, operand.below, count, operand.integers), operand.shape)
    # The offset keeps long sums away from 0, where a relative error means nothing.
    values = (rng.standard_normal(count) + (0 if operand.is_weight else 0.01)) * operand.scale
    return np.resize(values.astype({"fp32": "f4", "fp16": "f2"}[precision]), operand.shape)


def _operands(case: Case, precision: Precision) -> Feed:
    return {ascii_lowercase[i]: _array(item, i, precision) for i, item in enumerate(case.operands)}


def _model(case: Case, operands: Feed) -> tuple[bytes, Feed]:
    """The model, and those operands that are its inputs."""
    is_input = [isinstance(item, Random) and not item.is_weight for item in case.operands]
    feed = {k: v for (k, v), fed in zip(operands.items(), is_input, strict=True) if fed}
    types = {k: helper.np_dtype_to_tensor_dtype(v.dtype) for k, v in feed.items()}
    result_type = TensorProto.INT64 if "ArgMax" in case.nodes else types["a"]
    graph = helper.make_graph(
        [parser.parse_node(node) for node in case.nodes.split(";")],
        "row",
        [helper.make_tensor_value_info(k, types[k], v.shape) for k, v in feed.items()],
        [helper.make_tensor_value_info("y", result_type, None)],
        [numpy_helper.from_array(v, k) for k, v in operands.items() if k not in feed],
    )
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def _open(
    case: Case, operands: Feed, precision: Precision
) -> tuple[onnx2gpu.Session, dict[str, onnx2gpu.DeviceArray]]:
    model, feed = _model(case, operands)
    session = onnx2gpu.Session(model, precision=precision)
    return session, {name: session.upload(name, value) for name, value in feed.items()}


def _sample_step(size: int) -> int:
    return size // _SAMPLES | 1


def check(name: str, precision: Precision) -> tuple[float, Array]:
    """Our error, and a sample of the right answer. This also fills the cache of pipelines."""
    case = CASES[name]
    operands = _operands(case, precision)
    session, feed = _open(case, operands, precision)
    got = session.run(None, feed, on_device=True)[0].numpy()
    wide = {k: v.astype(np.float32) if v.dtype == np.float16 else v for k, v in operands.items()}
    model, wide_feed = _model(case, wide)
    (want,) = measuring.oracle(model, [wide_feed])
    return relative_error(got, want), want.ravel()[:: _sample_step(want.size)].copy()


@cache
def _copy_bytes_per_second(device: str) -> float:
    x = torch.rand(HUGE, device=device)
    return 2 * x.nbytes / device_seconds(x.clone, device)


def measure(row: Row, name: str, precision: Precision, sample: Array, device: str) -> None:
    case = CASES[name]
    operands = _operands(case, precision)
    session, feed = _open(case, operands, precision)
    with session:
        measuring.warm_up(partial(session.run, None, feed, on_device=True))
        dispatches = session.profile(feed, repeats=15, on_device=True).dispatches
    seconds = sum(dispatch.seconds for dispatch in dispatches)
    row.update(us=seconds * 1e6, dispatches=len(dispatches))

    pairs = zip(case.operands, operands.values(), strict=True)
    tensors = [torch.from_numpy(v).to(device) for item, v in pairs if isinstance(item, Random)]
    work = partial(case.torch, *case.setup(*tensors))
    y, torch_seconds = work(), device_seconds(work, device)
    row.update(torch_us=torch_seconds * 1e6, speedup=torch_seconds / seconds)
    if name in BANDWIDTH:
        moved = y.nbytes + sum(tensor.nbytes for tensor in tensors)
        row["of_copy"] = moved / seconds / _copy_bytes_per_second(device)
    theirs = y.flatten()[:: _sample_step(y.numel())].cpu().numpy()
    row["torch_error"] = relative_error(theirs, sample)


@click.command(help=__doc__)
@measuring.out_argument
@click.option("--rows", default="", help="Only those whose names hold this regular expression.")
@measuring.precision_option("fp32", "fp16")
@measuring.torch_device_option
def main(out: Path, rows: str, precisions: Sequence[Precision], torch_device: str) -> None:
    torch.set_grad_enabled(False)
    jobs = [
        (name, precision)
        for name in CASES
        for precision in precisions
        if re.search(rows, name) and (precision == "fp32" or name not in BANDWIDTH)
    ]
    with measuring.processes(12) as pool:
        checks = {job: pool.submit(check, *job) for job in reversed(jobs)}  # Slow ones first.
    table = measuring.Table(out)
    for name, precision in jobs:
        with table.row(f"{name} {precision}") as row:
            row["error"], sample = checks[name, precision].result()
            measure(row, name, precision, sample, torch_device)


if __name__ == "__main__":
    main()
