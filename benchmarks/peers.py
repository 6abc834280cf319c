"""Time engines side by side on the zoo: NumPy array in, fresh NumPy array out.

    python -m benchmarks.peers OUT.json --engines onnx2gpu,torch [small | heavy | NAME[:BATCH] ...]

Each figure is the median of 0.3 s of calls after warm-up, with the relative L2 error against ONNX
Runtime's CPU result. Networks are compiled side by side and then timed in turn. Rows are added to
OUT.json as they finish, so a long comparison can be split over several runs.

`plain` is onnx2gpu without matrix units, and `staged` with ones of 16x8x16 whose layout is unknown.
"""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime as ort
import torch

from benchmarks import measuring
from benchmarks.measuring import Array, Row
from benchmarks.torch_engine import network_call
from models import zoo, zoo_graphs
from onnx2gpu_runtime.capabilities import MatrixUnit
from onnx2gpu_runtime.devices.device import open_device

Call = Callable[[], Array]
WORK = Path(tempfile.gettempdir()) / "onnx2gpu-zoo"
SETS = {"small": zoo_graphs.NAMES + zoo_graphs.BATCHED, "heavy": zoo_graphs.HEAVY}
_PYTORCH = "torch", "compiled"
"""These share a process, and so cuDNN's choices."""
_TUNING = "tuned", *_PYTORCH
"""Their first call times kernels, and so must wait for its turn."""
_SECONDS = 0.3
_MOST_PROCESSES = 26


def stem(spec: str) -> Path:
    return WORK / spec.replace(":", "_b")


def network(spec: str) -> tuple[torch.nn.Module, torch.Tensor]:
    name, _, batch = spec.partition(":")
    return zoo.build(name, int(batch or 1))


def prepare(spec: str) -> None:
    """Write the ONNX file, the expected output and, where pnnx is on PATH, ncnn's files."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    net, x = network(spec)
    zoo.export(net, x, stem(spec).with_suffix(".onnx"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    (y,) = ort.InferenceSession(f"{stem(spec)}.onnx", options).run(None, {"x": x.numpy()})
    np.savez(stem(spec), x=x.numpy(), y=y)
    if shutil.which("pnnx"):
        torch.jit.trace(net, x[:1], check_trace=False).save(f"{stem(spec)}.pt")
        shape = f"inputshape={list(x[:1].shape)}".replace(" ", "")
        command = ["pnnx", f"{stem(spec).name}.pt", shape, "fp16=0"]
        subprocess.run(command, cwd=WORK, capture_output=True, check=False)


def open_onnx2gpu(spec: str, x: Array, half: bool, **options: bool) -> Call:
    import onnx2gpu

    session = onnx2gpu.Session(f"{stem(spec)}.onnx", precision="fp16" if half else None, **options)
    return lambda: session.run(None, {"x": x})[0]


def open_with_matrices(
    change: Callable[[MatrixUnit], MatrixUnit | None], spec: str, x: Array, half: bool
) -> Call:
    """onnx2gpu on the paths that other GPUs take."""
    device = open_device()
    if matrix := device.capabilities.matrix:
        device.capabilities = replace(device.capabilities, matrix=change(matrix))
    return open_onnx2gpu(spec, x, half)


def narrow_and_unknown(matrix: MatrixUnit) -> MatrixUnit:
    """As Intel's are. NVIDIA's GPUs have this shape too."""
    return replace(matrix.without_layouts(), rows=16, columns=8, depth=16)


def open_ncnn(spec: str, x: Array, half: bool) -> Call:
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
    if net.load_param(f"{stem(spec)}.ncnn.param") or net.load_model(f"{stem(spec)}.ncnn.bin"):
        raise RuntimeError("ncnn cannot load the model")

    def call() -> Array:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x, batch_index=0).clone())
            return np.array(extractor.extract("out0")[1].numpy(batch_index=0))

    return call


def open_webgpu(spec: str, x: Array, half: bool) -> Call:
    import onnx
    import onnxruntime_ep_webgpu as webgpu
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def devices() -> list[Any]:
        return [d for d in ort.get_ep_devices() if d.ep_name == webgpu.get_ep_name()]

    if not devices():
        ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices([devices()[0]], {})
    model = onnx.load(f"{stem(spec)}.onnx")
    if half:
        model = convert_float_to_float16(model, keep_io_types=True)
    session = ort.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[0]


def open_cpu(spec: str, x: Array, half: bool) -> Call:
    session = ort.InferenceSession(f"{stem(spec)}.onnx")
    return lambda: session.run(None, {"x": x})[0]


def open_torch(spec: str, x: Array, half: bool, compiled: bool = False) -> Call:
    return network_call(network(spec)[0], [x], half, compiled)


ENGINES: dict[str, Callable[[str, Array, bool], Call]] = {
    "onnx2gpu": open_onnx2gpu,
    "tuned": lambda *args: open_onnx2gpu(*args, tune=True),
    "plain": partial(open_with_matrices, lambda _: None),
    "staged": partial(open_with_matrices, narrow_and_unknown),
    "ncnn": open_ncnn,
    "webgpu": open_webgpu,
    "cpu": open_cpu,
    "torch": open_torch,
    "compiled": lambda *args: open_torch(*args, compiled=True),
}


_calls: dict[str, Call] = {}
"""What this process has opened, by engine."""


def open_engine(engine: str, precision: str, spec: str) -> None:
    warnings.simplefilter("ignore")
    _calls[engine] = ENGINES[engine](spec, np.load(f"{stem(spec)}.npz")["x"], precision == "fp16")
    if engine not in _TUNING:
        _calls[engine]()


def measure(engine: str, spec: str) -> Row:
    call = _calls[engine]
    seconds = measuring.warm_seconds(call, _SECONDS)
    error = measuring.relative_error(call(), np.load(f"{stem(spec)}.npz")["y"])
    return {"ms": round(seconds * 1e3, 3), "error": float(f"{error:.1e}")}


def rows(engines: Sequence[str], jobs: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str, Row]]:
    """Open each precision and network in a process of its own, then time them in turn."""
    workers = {job: measuring.processes(1) for job in jobs}
    opened = {(x, job): workers[job].submit(open_engine, x, *job) for x in engines for job in jobs}
    wait(opened.values())
    for (precision, spec), worker in workers.items():
        for engine in engines:
            try:
                opened[engine, (precision, spec)].result()
                row = worker.submit(measure, engine, spec).result()
            except Exception as error:  # One model's failure must not hide the others' figures.
                row = {"failed": repr(error)[:200]}
            yield f"{engine} {precision}", spec, row
    for worker in workers.values():
        worker.shutdown(wait=False)


@click.command(help=__doc__)
@measuring.out_argument
@click.argument("words", nargs=-1)
@click.option("--engines", required=True, help=", ".join(ENGINES))
@measuring.precision_option("fp16", "fp32")
def main(out: Path, words: Sequence[str], engines: str, precisions: Sequence[str]) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes already fill the cores.
    WORK.mkdir(exist_ok=True)
    results = json.loads(out.read_text()) if out.exists() else {}
    specs = [spec for word in words or SETS for spec in SETS.get(word, [word])]
    with measuring.processes(len(specs)) as pool:
        list(pool.map(prepare, [x for x in specs if not stem(x).with_suffix(".npz").exists()]))
    jobs = list(itertools.product(precisions, specs))
    for _, group in itertools.groupby(engines.split(","), lambda x: x in _PYTORCH or x):
        together = list(group)
        for start in range(0, len(jobs), _MOST_PROCESSES):
            for key, spec, row in rows(together, jobs[start : start + _MOST_PROCESSES]):
                results.setdefault(key, {})[spec] = row
                print(key, spec, row, flush=True)
                out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
