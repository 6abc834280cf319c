"""Decoders with random weights, node for node as exporters write them.

All spellings of one size and type of weights compute the same function.
"""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import onnx

from models.decoders.builder import EPSILON, POSITIONS, Llama, Shape
from models.decoders.dynamo import Dynamo
from models.decoders.genai import Genai
from models.decoders.opset24 import Opset24
from models.decoders.optimum import Optimum
from models.decoders.weights import BITS, blocks, halves
from models.decoders.whisper import Whisper

__all__ = ["BITS", "EPSILON", "POSITIONS", "Shape", "blocks", "halves", "write", "write_whisper"]

SIZES = {
    "tiny": Shape(2, 128, 256, 4, 2, 1024),
    "135m": Shape(30, 576, 1536, 9, 3, 49152),
    "1b": Shape(16, 2048, 8192, 32, 8, 128256),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
}
WHISPER_SIZES = {
    "whisper-tiny": Shape(4, 384, 1536, 6, 6, 51865),
    "whisper-small": Shape(12, 768, 3072, 12, 12, 51865),
}
SPELLINGS: dict[str, type[Llama]] = {
    "genai": Genai,
    "optimum": Optimum,
    "dynamo": Dynamo,
    "opset24": Opset24,
}


def write(
    path: Path, size: str | Shape = "tiny", weights: str = "int4", spelling: str = "genai"
) -> Path:
    """Save a Llama, with its weights in a file beside it."""
    shape = SIZES[size] if isinstance(size, str) else size
    return _save(path, lambda data: SPELLINGS[spelling](data, shape, BITS[weights]))


def write_whisper(path: Path, shape: Shape) -> Path:
    return _save(path, lambda data: Whisper(data, shape))


def _save(path: Path, builder: Callable[[BinaryIO], Llama | Whisper]) -> Path:
    with path.with_suffix(".data").open("wb") as data:
        model = builder(data).build()
    onnx.save(model, path)
    return path
