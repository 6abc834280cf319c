"""The arguments and options that several commands share."""

import math
import re
from pathlib import Path

import click


def check_amount(
    _context: click.Context, _option: click.Parameter, number: float | None
) -> float | None:
    """Click's own ranges let NaN through."""
    if number is not None and not 0 <= number < math.inf:
        raise click.BadParameter(f"{number} is not a finite number of at least 0")
    return number


def _parse_shapes(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([0-9]{1,10}(?:[x,][0-9]{1,10})*)?", text, re.DOTALL)
        if not match:
            raise click.BadParameter(f"{text!r} is not of the form x=1x3x224x224")
        shapes[match[1]] = tuple(map(int, re.findall("[0-9]+", match[2] or "")))
    return shapes


model = click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
inputs = click.option(
    "-i",
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]FILE",
    help="An .npy file for one input, or an .npz file of inputs by name. May repeat.",
)
shapes = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=1x3x224x224",
    callback=_parse_shapes,
    help="The shape of an input whose dimensions the model leaves open. May repeat.",
)
device = click.option(
    "--device",
    type=click.IntRange(min=0),
    metavar="N",
    help="An index from `onnx2gpu devices`. By default 0, the best.",
)
precision = click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16"]),
    help="fp16 stores in half precision and accumulates in float32. By default fp32, unless the "
    "model was converted with fp16.",
)
tune = click.option(
    "--tune", is_flag=True, help="Time the candidates for each kernel, and remember the fastest."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
