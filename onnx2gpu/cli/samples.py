"""Inputs for the commands that need not be given any."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx2gpu.cli.arrays import Source, flatten, read_feed
from onnx2gpu.cli.text import shape_text
from onnx2gpu.limits import MAX_ELEMENTS, MAX_RANK, check_limit
from onnx2gpu.model import Port
from onnx2gpu.model.elements import is_any_float
from onnx2gpu_runtime.errors import InputError

OPEN_LENGTH = 64
"""For open dimensions but the first, which is taken to be a batch of one."""


def sample_feed(
    ports: Sequence[Port], inputs: Sequence[str], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Any]:
    """The inputs that are given, and made-up ones for the rest."""
    names = [port.name for port in ports]
    if unknown := sorted(shapes.keys() - set(names)):
        raise InputError(f"--shape names {unknown}, but the model's inputs are {names}")
    feed: dict[str, Any] = read_feed([Source.parse(text, names) for text in inputs], names)
    shapes = {name: array.shape for name, array in feed.items()} | dict(shapes)
    lengths = {
        dimension: length
        for port in ports
        for dimension, length in zip(port.shape or (), shapes.get(port.name, ()), strict=False)
        if isinstance(dimension, str)
    }
    generator = np.random.default_rng(0)
    for port in ports:
        if port.name not in feed:
            shape = shapes[port.name] if port.name in shapes else _usual_shape(port, lengths)
            feed[port.name] = _made_up(port, shape, generator)
    return feed


def feed_shapes(feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in flatten(list(feed), list(feed.values()))}


def feed_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items()) or "no input"


def _usual_shape(port: Port, lengths: Mapping[Any, int]) -> list[int]:
    """`lengths` are those that other inputs give to named dimensions."""
    if port.shape is None:
        raise InputError(f"the model does not say what shape {port.name!r} has: use --shape")
    return [
        n if isinstance(n, int) else lengths.get(n, OPEN_LENGTH if axis else 1)
        for axis, n in enumerate(port.shape)
    ]


def _made_up(port: Port, shape: Sequence[int], generator: np.random.Generator) -> Any:
    check_limit(len(shape), MAX_RANK, f"the rank of {port.name!r}")
    check_limit(math.prod(n or 1 for n in shape), MAX_ELEMENTS, f"the size of {port.name!r}")
    if is_any_float(port.dtype):
        array = generator.random(shape, np.float32).astype(port.dtype, copy=False)
    else:  # One is a valid token, index, length and mask.
        array = np.ones(shape, port.dtype)
    return [array] if "seq" in port.containers else array
