"""Find the text on a page with the PP-OCR detector: python -m models.demo [PICTURE]"""

import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw, ImageOps

import onnx2gpu
from models import pages, real_models
from models.real_models import Array

_SIZE_STEP = 32
"""The detector takes multiples of this."""
_LONGEST_SIDE = 1280
_THRESHOLD = 0.3
_GROWTH = 0.9
"""The detector marks the core of each line, so boxes grow by this much of their thickness."""

Box = tuple[float, float, float, float]


def fitted(picture: Image.Image) -> Image.Image:
    scale = min(1, _LONGEST_SIDE / max(picture.size))
    width, height = (max(1, round(n * scale / _SIZE_STEP)) * _SIZE_STEP for n in picture.size)
    return ImageOps.exif_transpose(picture.resize((width, height))).convert("RGB")


def detector_input(picture: Image.Image) -> Array:
    """One channels-first BGR image, in [-1, 1]."""
    pixels = np.asarray(picture, np.float32)[..., ::-1].transpose(2, 0, 1)
    return pixels[None] / np.float32(127.5) - np.float32(1)


def boxes(probability: Array) -> Iterator[Box]:
    """A box around each connected patch of likely text."""
    mask = Image.fromarray(np.uint8(probability > _THRESHOLD)).copy()
    while (unseen := np.argwhere(np.asarray(mask) == 1)).size:
        seed = int(unseen[0, 1]), int(unseen[0, 0])
        ImageDraw.floodfill(mask, seed, 2)
        patch = np.argwhere(np.asarray(mask) == 2)
        ImageDraw.floodfill(mask, seed, 0)
        (top, left), (bottom, right) = patch.min(0), patch.max(0)
        margin = _GROWTH * min(bottom - top, right - left)
        yield left - margin, top - margin, right + margin, bottom + margin


@click.command(help=__doc__)
@click.argument("source", metavar="[PICTURE]", required=False, type=click.Path(exists=True))
@click.option("--folder", default="demo", type=click.Path(path_type=Path), help="For the results.")
def main(source: str | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx2gpu.convert(real_models.path("ppocr_det"), folder / "detector.bin")
    print(f"Converted the PP-OCR text detector to {model}")

    picture = fitted(Image.open(source) if source else pages.page(0))
    session, feed = onnx2gpu.Session(model), {"x": detector_input(picture)}
    for call in ("The first call, which compiles,", "The second call"):
        start = time.perf_counter()
        (probability,) = session.run(None, feed)
        print(f"{call} took {1e3 * (time.perf_counter() - start):.1f} ms on {session.device.name}")

    found = list(boxes(probability[0, 0]))
    draw = ImageDraw.Draw(picture, "RGBA")
    for box in found:
        draw.rectangle(box, fill=(255, 200, 0, 60), outline="crimson", width=2)
    picture.save(folder / "found.png")
    print(f"Found {len(found)} lines of text: see {folder / 'found.png'}")


if __name__ == "__main__":
    main()
