"""Measure what it costs to go through ONNX Runtime, beside the same calls of a `Session`.

    python -m benchmarks.provider OUT.json [NETWORK ...] [--decoder MODEL.onnx] [--host-memory]

The two take turns, and each figure is the median of the turns. A decoder is laid out as
onnxruntime-genai's builder does. It writes one token a call, after a prompt of 300, with the logits
on the host after each. Its figures are tokens a second, and each loop must give the same tokens.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import onnxruntime
from onnx.parser import parse_model

import onnx2gpu
from benchmarks import measuring
from benchmarks.measuring import Feed, Row, relative_error
from models import zoo_graphs
from onnx2gpu import provider
from onnx2gpu.model import Precision
from onnx2gpu.provider.factory import WEBGPU

SMALL = "decoder", "mobilenet_v2", "shufflenet_v2", "resnet50"
PROMPT = list(range(1, 301))
_TURNS = 5


def through_runtime(model: Path | bytes, **options: str) -> Any:
    return onnxruntime.InferenceSession(model, providers=[(provider.get_ep_name(), options)])


def measure_call(row: Row, model: onnx.ModelProto, precision: Precision) -> None:
    content = model.SerializeToString()
    direct = onnx2gpu.Session(content, precision=precision)
    engines = direct, through_runtime(content, precision=precision)
    (port,) = direct.get_inputs()
    feed = {port.name: np.random.default_rng(0).standard_normal(port.shape, np.float32)}
    calls = [partial(engine.run, None, feed) for engine in engines]
    row["error"] = relative_error(calls[1]()[0], calls[0]()[0])
    turns = [[1e6 * measuring.warm_seconds(call, 0.05) for call in calls] for _ in range(_TURNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    row.update(session_us=ours, runtime_us=theirs, extra_us=theirs - ours, ratio=theirs / ours)


class Decoder:
    """Each loop yields tokens without end, greedily."""

    def __init__(self, path: Path) -> None:
        self.path = path
        graph = onnx.load(path, load_external_data=False).graph
        pasts = [port for port in graph.input if port.name.startswith("past")]
        self.pasts = [port.name for port in pasts]
        self.presents = [name.replace("past_key_values", "present") for name in self.pasts]
        kind = pasts[0].type.tensor_type
        _, heads, _, width = (length.dim_value for length in kind.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        self.empty = np.zeros((1, heads, 0, width), dtype)
        self.vocabulary = graph.output[0].type.tensor_type.shape.dim[-1].dim_value

    def direct(self, session: onnx2gpu.Session) -> Iterator[int]:
        cache: list[Any] = [self.empty] * len(self.pasts)
        tokens, length = PROMPT, len(PROMPT)
        while True:
            feed = _feed(tokens, length) | dict(zip(self.pasts, cache, strict=True))
            logits, *cache = session.run(["logits", *self.presents], feed, on_device=self.presents)
            tokens, length = [_best(logits)], length + 1
            yield tokens[0]

    def bound(self, session: Any) -> Iterator[int]:
        cache = [onnxruntime.OrtValue.ortvalue_from_numpy(self.empty)] * len(self.pasts)
        tokens, length, binding = PROMPT, len(PROMPT), session.io_binding()
        while True:
            for name, array in _feed(tokens, length).items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            for past, present, value in zip(self.pasts, self.presents, cache, strict=True):
                binding.bind_ortvalue_input(past, value)
                binding.bind_output(present, "gpu")
            session.run_with_iobinding(binding)
            logits, *cache = binding.get_outputs()
            tokens, length = [_best(logits.numpy())], length + 1
            yield tokens[0]

    def in_genai(self, name: str, length: int) -> Callable[[], Iterator[int]]:
        import onnxruntime_genai as genai

        provider.register(genai, name)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "genai_config.json").write_text(json.dumps(self._configuration(length)))
            for file in self.path.resolve().parent.iterdir():
                Path(folder, file.name).symlink_to(file)
            configuration = genai.Config(folder)
            configuration.append_provider(name)
            model = genai.Model(configuration)

        def loop() -> Iterator[int]:
            generator = genai.Generator(model, genai.GeneratorParams(model))
            generator.append_tokens(PROMPT)
            while True:
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])

        return loop

    def _configuration(self, length: int) -> dict[str, Any]:
        _, heads, _, width = self.empty.shape
        decoder = {"filename": self.path.name, "num_hidden_layers": len(self.pasts) // 2}
        decoder |= {"num_key_value_heads": heads, "head_size": width}
        model = {"type": "llama", "context_length": length, "vocab_size": self.vocabulary}
        model |= {"decoder": decoder, "eos_token_id": 0, "pad_token_id": 0}
        return {"model": model, "search": {"max_length": length}}


def _feed(tokens: list[int], length: int) -> Feed:
    return {"input_ids": np.array([tokens], "i8"), "attention_mask": np.ones((1, length), "i8")}


def _best(logits: measuring.Array) -> int:
    """NumPy is slow at half precision. Of positive floats, the larger has the larger bits."""
    return int(logits[0, -1].view(f"i{logits.itemsize}").argmax())


def generate(loop: Callable[[], Iterator[int]], steps: int) -> tuple[float, list[int]]:
    tokens = loop()
    first, start = next(tokens), time.perf_counter()
    rest = list(islice(tokens, steps))
    return steps / (time.perf_counter() - start), [first, *rest]


def measure_decoder(table: measuring.Table, path: Path, steps: int) -> None:
    decoder, length = Decoder(path), len(PROMPT) + steps + 2
    direct = partial(decoder.direct, onnx2gpu.Session(path))
    _, wanted = generate(direct, steps)
    openers = {
        "io_binding": lambda: partial(decoder.bound, through_runtime(path)),
        "genai": partial(decoder.in_genai, provider.get_ep_name(), length),
        "genai as WebGPU": partial(decoder.in_genai, WEBGPU, length),
    }
    for name, opener in openers.items():
        with table.row(f"{path.stem} {name}") as row:
            loops = direct, opener()
            row["same_tokens"] = generate(loops[1], steps)[1] == wanted
            turns = [[generate(loop, steps)[0] for loop in loops] for _ in range(3)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            row.update(session=ours, runtime=theirs, ratio=theirs / ours)


@click.command(help=__doc__)
@measuring.out_argument
@click.argument("names", nargs=-1, type=click.Choice(["relu", *zoo_graphs.NAMES]))
@measuring.precision_option("fp16")
@click.option("--decoder", "decoders", multiple=True, type=click.Path(True, path_type=Path))
@click.option("--host-memory", is_flag=True, help="Register without device memory, as `exec` does.")
@click.option("--steps", default=128, show_default=True)
def main(
    out: Path,
    names: Sequence[str],
    precisions: Sequence[Precision],
    decoders: Sequence[Path],
    host_memory: bool,
    steps: int,
) -> None:
    provider.register(device_memory=not host_memory)
    table = measuring.Table(out)
    relu = (
        '<ir_version: 10, opset_import: ["" : 21]> g (float[16] x) => (float[16] y) {y = Relu(x)}'
    )
    for name in names or (() if decoders else ("relu", *SMALL)):
        for precision in precisions:
            with table.row(f"{name} {precision}" + " host memory" * host_memory) as row:
                model = parse_model(relu) if name == "relu" else zoo_graphs.load(name)
                measure_call(row, model, precision)
    for path in decoders:
        measure_decoder(table, path, steps)


if __name__ == "__main__":
    main()
