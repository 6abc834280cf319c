"""`onnx2gpu convert`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx2gpu import conversion
from onnx2gpu.cli.output import print_json, print_line, progress
from onnx2gpu.cli.text import amount_text
from onnx2gpu.model import Precision


def convert(
    model: Path,
    output: Path | None,
    precision: Precision | None,
    shapes: Mapping[str, Sequence[int]],
    as_json: bool,
) -> None:
    with progress(f"Converting {model}"):
        written = conversion.convert(model, output, precision=precision, shapes=shapes)
    size = written.stat().st_size
    if as_json:
        print_json({"output": str(written), "bytes": size})
    else:
        print_line(f"Wrote {written} ({amount_text(size, 'B')})")
