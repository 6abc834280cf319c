"""Time language models with random weights, on onnx2gpu and on llama.cpp's Vulkan back end.

    python -m benchmarks.decoders OUT.json [SIZE ...]

\b
prompt: tokens a second when reading 512 at once.
decode@N: tokens a second when writing 128, one a call, after N in the cache, with the logits on
  the host after each. It is the best of four passes, and "first decode@N" is the first.
median_ms@N, slowest_ms@N: one call, over all four passes.
first_s: from opening the model to its second call's end.
new_process_s: from starting Python to the first token, with warm caches on disk.
device_mb: the most that is held through Vulkan after any pass. weights_mb is the file's size.
error: of the logits against ONNX Runtime, after a prompt or a long cache and 20 more tokens.
"""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import onnx2gpu
from benchmarks import llama_cpp, measuring
from benchmarks.measuring import Row, relative_error, seconds_of
from models import decoders
from models.generation import Decoder
from onnx2gpu_runtime.devices.device import open_device

PROMPT, STEPS, DEPTHS, PASSES = 512, 128, (0, 4096), 4
FOLDER = Path(tempfile.gettempdir()) / "onnx2gpu-decoders"


def tokens(batch: int, start: int, stop: int) -> measuring.Array:
    return np.tile(np.arange(start, stop), (batch, 1))


def random_cache(decoder: Decoder, batch: int, depth: int) -> list[Any]:
    empty = decoder.empty_cache(batch)
    _, heads, _, head = empty[0].shape
    return [decoders.halves("cache", (batch, heads, depth, head))] * len(empty)


def token_seconds(decoder: Decoder, batch: int, depth: int) -> list[float]:
    """The loop that any caller writes: each step's `present` is the next one's `past`."""
    filled = zip(decoder.pasts, random_cache(decoder, batch, depth), strict=True)
    cache = [decoder.session.upload(name, array) for name, array in filled]
    steps, clock = tokens(batch, 0, STEPS).T[..., None].copy(), [time.perf_counter()]
    for step, token in enumerate(steps):
        _, cache = decoder.step(token, cache, depth + step)
        clock.append(time.perf_counter())
    return list(np.diff(clock))


def measure_speed(row: Row, path: Path, batch: int) -> Decoder:
    start = time.perf_counter()
    decoder = Decoder(onnx2gpu.Session(path))
    empty = decoder.empty_cache(batch)
    decoder.step(tokens(batch, 6, 7), decoder.step(tokens(batch, 1, 6), empty, 0)[1], 5)
    row["first_s"] = time.perf_counter() - start
    prompt = tokens(batch, 0, PROMPT)
    row["prompt"] = prompt.size / min(seconds_of(decoder.step, prompt, empty, 0) for _ in range(30))
    held = []
    for depth in DEPTHS:
        # Every pass sees new lengths, as a conversation does. The first one pays for any compiling.
        passes = []
        for turn in range(PASSES):
            passes.append(token_seconds(decoder, batch, depth + turn * STEPS))
            held.append(open_device().allocated_bytes)
        rates = batch * STEPS / np.sum(passes, axis=1)
        row[f"decode@{depth}"], row[f"first decode@{depth}"] = rates.max(), rates[0]
        row[f"median_ms@{depth}"] = 1e3 * np.median(passes)
        row[f"slowest_ms@{depth}"] = 1e3 * np.max(passes)
    row["device_mb"] = max(held) / 1e6
    row["weights_mb"] = path.with_suffix(".data").stat().st_size / 1e6
    return decoder


def error(decoder: Decoder, path: Path, batch: int) -> float:
    errors = []
    for depth, first in ((0, PROMPT), (DEPTHS[-1], 1)):
        past, text = random_cache(decoder, batch, depth), tokens(batch, 0, first + 20)
        _, cache = decoder.step(text[:, :first], past, depth)
        for at in range(first, text.shape[1]):
            got, cache = decoder.step(text[:, at : at + 1], cache, depth + at)
        # ONNX Runtime continues a cache by several tokens only in a batch of one.
        (want,) = measuring.oracle(path, [decoder.feed(text[-1:], [x[-1:] for x in past], depth)])
        errors.append(relative_error(got[-1, -1], want[0, -1].astype(np.float32)))
    return float(np.max(errors))


def new_process_seconds(path: Path) -> float:
    """The first run fills the caches on disk."""
    for _ in range(2):
        start = time.time()
        end = float(measuring.command("benchmarks.first_token", path))
    return end - start


def choices(name: str, values: Any, *default: str) -> Any:
    kind = click.Choice(list(values))
    return click.option(*name.split(), type=kind, multiple=True, default=default, show_default=True)


@click.command(help=__doc__)
@measuring.out_argument
@click.argument("sizes", nargs=-1, type=click.Choice(list(decoders.SIZES)))
@choices("--engine engines", ["onnx2gpu", "llama.cpp"], "onnx2gpu", "llama.cpp")
@choices("--spelling spellings", decoders.SPELLINGS, "genai")
@choices("--weights formats", decoders.BITS, "int4")
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=[1])
@click.option("--check/--no-check", default=True, help="Measure the error, which is slow.")
@click.option("--new-process/--no-new-process", default=True, help="Measure new_process_s.")
def main(
    out: Path,
    sizes: tuple[str, ...],
    engines: tuple[str, ...],
    spellings: tuple[str, ...],
    formats: tuple[str, ...],
    batches: tuple[int, ...],
    check: bool,
    new_process: bool,
) -> None:
    table = measuring.Table(out)
    FOLDER.mkdir(exist_ok=True)
    for size, weights in itertools.product(sizes or ("135m", "1b", "8b"), formats):
        for spelling, batch in itertools.product(
            spellings if "onnx2gpu" in engines else (), batches
        ):
            with table.row(f"{size} {weights} {spelling} batch {batch}") as row:
                path = FOLDER / f"{size}-{weights}-{spelling}.onnx"
                if not path.exists():
                    decoders.write(path, size, weights, spelling)
                decoder = measure_speed(row, path, batch)
                with decoder.session:
                    if check:
                        row["error"] = error(decoder, path, batch)
                if new_process and batch == 1:
                    row["new_process_s"] = new_process_seconds(path)
        if "llama.cpp" in engines:
            with table.row(f"{size} {weights} llama.cpp batch 1") as row:
                path = FOLDER / f"{size}-{weights}.gguf"
                if not path.exists():
                    llama_cpp.write(path, decoders.SIZES[size], weights)
                row.update(llama_cpp.rates(path, PROMPT, STEPS, DEPTHS))


if __name__ == "__main__":
    main()
