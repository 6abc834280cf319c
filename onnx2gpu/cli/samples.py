"""Inputs for the commands that need not be given any."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2gpu.cli.arrays import Source, flatten, read_feed
from onnx2gpu.cli.text import shape_text
from onnx2gpu.limits import MAX_ELEMENTS, MAX_RANK, check_limit
from onnx2gpu.model import Port
from onnx2gpu.model.elements import is_any_float
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.plan import Array

OPEN_LENGTH = 64
"""For open dimensions but the first, which is taken to be a batch of one."""
_INTEGER_LIMITS = (4096, 256, 8, 2)
"""In turn, as a table of tokens, of positions or of token types may be short."""


def sample_feed(
    ports: Sequence[Port],
    inputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    accepts: Callable[[Mapping[str, Any]], bool] | None = None,
) -> dict[str, Any]:
    """The inputs that are given, and made-up ones for the rest.

    Made-up integers are all 1, unless `accepts` can tell which feeds are valid for the model.
    """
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
    missing = [port for port in ports if port.name not in feed]
    for port in missing:
        shape = shapes[port.name] if port.name in shapes else _usual_shape(port, lengths)
        feed[port.name] = _made_up(port, shape, generator)
    if accepts:
        for port in missing:
            ones = feed[port.name]
            trials = (feed | {port.name: x} for x in _varied_integers(port, ones, generator))
            feed = next(filter(accepts, trials), feed)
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


def _varied_integers(port: Port, ones: Any, generator: np.random.Generator) -> Iterator[Array]:
    """Random values in place of ones, from the widest range to the narrowest."""
    if port.containers or port.dtype.kind not in "biu":
        return
    # Masks, lengths and single numbers must agree with other inputs in ways that nothing checks.
    if re.search("mask|len", port.name, re.IGNORECASE) or ones.shape in ((), (1,)):
        return
    highest = 2 if port.dtype.kind == "b" else np.iinfo(port.dtype).max + 1
    if ones.ndim == 1 and ones.size <= MAX_RANK:  # It may be a shape, which must stay small.
        highest = min(highest, 4)
    for limit in sorted({min(limit, highest) for limit in _INTEGER_LIMITS}, reverse=True):
        # Zero is a last resort, as the input may be a divisor.
        yield generator.integers(limit > 2, limit, ones.shape).astype(port.dtype)
