"""Tabulates the paths that the benchmarks take on other GPUs, and their registers and spills.

    python -m benchmarks.drivers FOLDER [--gpu m1] [--model resnet50] [--precision fp16]

The drivers are unpacked in FOLDER, which takes 500 MB, Debian on x86-64 and a C compiler. What each
compiler said of each shader is left there, as GPU-PRECISION.json.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.drivers import mesa
from benchmarks.drivers.compiling import LLAMAS
from benchmarks.measuring import Row, precision_option
from models import zoo_graphs
from onnx2gpu.cli.output import print_line, print_table

MODELS = [*zoo_graphs.NAMES, *zoo_graphs.BATCHED, *zoo_graphs.HEAVY, *LLAMAS]
_HEADINGS = ["GPU", "Precision", "Subgroups", "Products", "Attention"]
_NUMBERS = ["Shaders", "Most registers", "Spilling"]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--gpu", "gpus", type=click.Choice(mesa.GPUS), multiple=True, default=[*mesa.GPUS])
@click.option("--model", "models", type=click.Choice(MODELS), multiple=True, default=MODELS)
@precision_option("fp16", "fp32")
def main(
    folder: Path, gpus: Sequence[str], models: Sequence[str], precisions: Sequence[str]
) -> None:
    mesa.unpack(folder)
    rows, spills = [], []
    for gpu in gpus:
        for precision in precisions:
            click.echo(f"Compiling for {gpu} in {precision}", err=True)
            words = "-m", "benchmarks.drivers.compiling", gpu, precision, *models
            report = mesa.python_on(mesa.GPUS[gpu], folder, *words)
            (folder / f"{gpu}-{precision}.json").write_text(report)
            shaders = json.loads(report)["shaders"]
            rows.append((gpu, precision, *_summary(shaders)))
            spills += [
                (gpu, precision, x["model"], x["kernel"], x["spills"], x["tile"] or "")
                for x in shaders
                if x["spills"]
            ]
    print_table(_HEADINGS + _NUMBERS, rows, _NUMBERS)
    if spills:
        print_line()
        print_table(["GPU", "Precision", "Model", "Kernel", "Spills", "Tile"], spills, ["Spills"])


def _summary(shaders: list[Row]) -> tuple[object, ...]:
    def distinct(key: str, *kernels: str) -> str:
        found = {str(x[key]) for x in shaders if x[key] and (x["kernel"] in kernels or not kernels)}
        return ", ".join(sorted(found)) or "none"

    return (
        distinct("subgroup"),
        distinct("engine", "matmul"),
        distinct("kernel", "attention", "fma_attention", "decode"),
        len(shaders),
        max(x["registers"] for x in shaders),
        sum(x["spills"] > 0 for x in shaders),
    )


if __name__ == "__main__":
    main()
