"""Random weights that depend on their name alone, so that every spelling has the same ones."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BITS = {"int4": 4, "int8": 8, "fp16": 16}
BLOCK = 32
_PERIOD = 200_003
"""Halves repeat after this many, as drawing billions is slow. A prime, so that rows differ."""


def _random(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def halves(name: str, shape: tuple[int, ...], spread: float = 1) -> Array:
    values = _random(name).standard_normal(_PERIOD, np.float32) * spread
    return np.resize(values.astype(np.float16), shape)


def blocks(name: str, rows: int, columns: int, bits: int) -> tuple[Array, Array]:
    """Random codes, and scales that keep a product as large as its input."""
    words = _random(name).bit_generator.random_raw(rows * columns * bits // 64)
    scale = 12**0.5 / (2**bits * columns**0.5)
    # Codes have a mean of minus a half, which scales of both signs cancel.
    signs = _random(f"{name}.signs").integers(2, size=(rows, columns // BLOCK), dtype=bool)
    scales = np.where(signs, np.float16(scale), np.float16(-scale))
    return words.view(np.uint8).reshape(rows, columns // BLOCK, -1), scales
