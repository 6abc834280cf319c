"""Random numbers, as a hash of the seed, the call and the element's position.

A `seed` gives the same sequence of results in every session, though not ONNX Runtime's.
"""

import math
from collections.abc import Sequence

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT32, UINT32, DType, is_float
from onnx2gpu.graph.movement import iota, narrow, reshape, squeeze, unsqueeze
from onnx2gpu.graph.reduction import arg_extreme
from onnx2gpu.graph.sizes import Size, product
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, dimensions
from onnx2gpu.importer.operators.arguments import element_type
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_FRACTION_BITS = 23
_STREAM_STEP = 0x9E3779B9


def uniform(shape: Sequence[Size], seed: float | None, call: Tensor, stream: int = 0) -> Tensor:
    """Float32 numbers strictly between 0 and 1. Streams are independent of one another."""
    number, fresh_seed = (reshape(narrow(call, 0, word, 1), ()) for word in range(2))
    start = fresh_seed if seed is None else constant(np.float32(seed).view(UINT32))
    key = _mix(_mix(start + (stream + 1) * _STREAM_STEP % (1 << 32)) + number)
    shape = dimensions(shape)
    positions = reshape(iota(product(shape), UINT32), shape)
    bits = _mix(_mix(positions + key) ^ _mix(key + _STREAM_STEP))
    fraction = cast(apply("shift_right", bits, 32 - _FRACTION_BITS), FLOAT32)
    return (fraction + 0.5) * 2.0**-_FRACTION_BITS


def _mix(x: Tensor) -> Tensor:
    """A permutation of 32-bit words in which every bit depends on every other."""
    x = (x ^ apply("shift_right", x, 16)) * 0x7FEB352D
    x = (x ^ apply("shift_right", x, 15)) * 0x846CA68B
    return x ^ apply("shift_right", x, 16)


def _exponential(shape: Sequence[Size], seed: float | None, call: Tensor) -> Tensor:
    # A GPU's logarithm may have the wrong sign next to 1.
    return -apply("log1p", -uniform(shape, seed, call))


def _normal(shape: Sequence[Size], seed: float | None, call: Tensor) -> Tensor:
    """The Box-Muller transform."""
    radius = apply("sqrt", 2 * _exponential(shape, seed, call))
    return radius * apply("cos", math.pi * uniform(shape, seed, call, stream=1))


def _type_like(x: Tensor, code: int | None) -> DType:
    dtype = x.dtype if code is None else element_type(code)
    if not is_float(dtype):
        raise ModelError(f"random numbers must be floats, not {dtype}")
    return dtype


@operator("RandomUniform")
def random_uniform(
    *,
    call: Tensor,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return cast(uniform(shape, seed, call) * (high - low) + low, element_type(dtype))


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor,
    *,
    call: Tensor,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return cast(uniform(x.shape, seed, call) * (high - low) + low, _type_like(x, dtype))


@operator("RandomNormal")
def random_normal(
    *,
    call: Tensor,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return cast(_normal(shape, seed, call) * scale + mean, element_type(dtype))


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    call: Tensor,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return cast(_normal(x.shape, seed, call) * scale + mean, _type_like(x, dtype))


@operator("Bernoulli")
def bernoulli(
    x: Tensor, *, call: Tensor, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    hits = uniform(x.shape, seed, call) < cast(x, FLOAT32)
    return cast(hits, x.dtype if dtype is None else element_type(dtype))


@operator("Multinomial")
def multinomial(
    x: Tensor, *, call: Tensor, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """With Gumbel noise added, each logit is the largest as often as its class is likely."""
    if x.rank != 2 or x.shape[1] < 1:
        raise ModelError(f"the shape {list(x.shape)} is not [batch, classes]")
    noise = -apply("log", _exponential((x.shape[0], sample_size, x.shape[1]), seed, call))
    winners = arg_extreme("max", unsqueeze(cast(x, FLOAT32), 1) + noise, -1, last=False)
    return cast(squeeze(winners, -1), element_type(dtype))
