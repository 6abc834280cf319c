"""Fourier transforms and the mel filter bank.

A complex tensor has its real and imaginary parts along a last axis of length 2, and a real one
has length 1 there. Twiddle factors are constants, because a GPU's sine is too coarse for them.
Transforms stay in float32, as a spectrum's weak bins, whose logarithm or phase is taken next, lie
below the rounding errors of half precision.
"""

import math

import numpy as np

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import FLOAT32, INT32, DType
from onnx2gpu.graph.host import read_array, read_ints
from onnx2gpu.graph.movement import (
    iota,
    move_axis,
    narrow,
    normal_axis,
    pad,
    reindex,
    reshape,
    unsqueeze,
)
from onnx2gpu.graph.tensor import Tensor, cast, constant, equal, maximum, where
from onnx2gpu.importer.operators.arguments import element_type, scalar, widened
from onnx2gpu.importer.registry import operator
from onnx2gpu.limits import check_limit
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array

MAX_DIRECT_LENGTH = 512
"""A transform up to this length is one matrix product. A longer one is split into such."""
MAX_LENGTH = 1 << 24


@operator("DFT", since=17)
def dft_17(
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(x, dft_length, constant(axis), inverse=inverse, onesided=onesided)


@operator("DFT", since=20)
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = normal_axis(-2 if axis is None else _integer(axis), x.rank)
    if along == x.rank - 1 or x.shape[-1] not in (1, 2):
        raise ModelError("the last axis must hold real and imaginary parts, and no signal")
    samples = int(x.shape[along])
    length = 2 * (samples - 1) if inverse and onesided else samples
    length = length if dft_length is None else _integer(dft_length)
    _check_length(length)
    half = length // 2 + 1
    signal = move_axis(widened(x), along, -2)
    signal = narrow(signal, -2, 0, min(samples, half if inverse and onesided else length))
    if not inverse:
        if onesided and x.shape[-1] == 2:
            raise ModelError("a one-sided transform needs a real signal")
        result = _transform(signal, length, half if onesided else length, -1)
        if x.shape[-1] == 1 and length.bit_count() > 1:
            result = _above_branch_cut(result)
    elif onesided:
        # Each bin that has a mirror image stands for both, whose imaginary parts cancel.
        copies = 1 + (2 * np.arange(int(signal.shape[-2])) % length != 0)
        signal = signal * constant(copies[:, None] / length, signal.dtype)
        result = narrow(_transform(signal, length, length, 1), -1, 0, 1)
    else:
        result = _transform(signal, length, length, 1) / length
    return cast(move_axis(result, -2, along), x.dtype)


@operator("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if signal.rank == 2:  # as PyTorch exports a real signal
        signal = unsqueeze(signal, -1)
    if signal.rank != 3 or (window is not None and window.rank != 1):
        raise ModelError("the signal must have three axes, and the window one")
    batch, samples, parts = signal.shape
    length = samples if window is None else window.shape[0]
    length = length if frame_length is None else _integer(frame_length)
    step = _integer(frame_step)
    if step < 1 or length > samples:
        raise ModelError(f"frames of {length} in steps of {step} do not fit {samples} samples")
    shape = (batch, (samples - length) // step + 1, length, parts)
    frames = reindex(signal, shape, lambda p: (p[0], p[1] * step + p[2], p[3]))
    if window is not None:
        frames = frames * reshape(window, [length, 1])
    return dft(frames, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, length, rate = map(_integer, (num_mel_bins, dft_length, sample_rate))
    edges = [float(read_array(scalar(x))) for x in (lower_edge_hertz, upper_edge_hertz)]
    _check_length(length)
    _check_length(bands)
    if not 0 <= edges[0] <= edges[1] <= rate or rate < 1:
        raise ModelError(f"the band {edges} does not fit the sample rate {rate}")
    # The mel scale is a multiple of log(1 + hertz / 700), and the triangles are even on it.
    low, high = (math.log1p(hertz / 700) for hertz in edges)
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners = constant((length + 1) * hertz // rate, FLOAT32)
    left, peak, right = (narrow(corners, 0, start, bands) for start in range(3))
    bins = cast(iota(length // 2 + 1, INT32, trailing=1), FLOAT32)
    rising = (bins - left) / maximum(peak - left, 1)
    falling = (right - bins) / maximum(right - peak, 1)
    weights = where(equal(bins, peak), 1, maximum(where(bins < peak, rising, falling), 0))
    return cast(weights, element_type(output_datatype))


def _above_branch_cut(spectrum: Tensor) -> Tensor:
    """Give the first bin of a real signal the least normal imaginary part instead of zero.

    PyTorch exports atan2 in a form that gives -pi for a zero where PyTorch itself gives pi, and
    vocoders feed that phase to their networks. In ONNX Runtime, rounding errors lift the bin off
    zero unless the length is a power of two, and exported models have come to rely on that.
    """
    nudge = np.zeros((int(spectrum.shape[-2]), 2))
    nudge[0, 1] = np.finfo(np.float32).smallest_normal
    return spectrum + constant(nudge, spectrum.dtype)


def _integer(x: Tensor) -> int:
    return read_ints(scalar(x))[0]


def _check_length(length: int) -> None:
    if length < 1:
        raise ModelError(f"the length {length} is not positive")
    check_limit(length, MAX_LENGTH, "the length of the transform")


def _transform(x: Tensor, length: int, bins: int, sign: int) -> Tensor:
    """The first `bins` of the transform of [..., samples, parts], with zeros up to `length`."""
    if length <= MAX_DIRECT_LENGTH:
        return _directly(x, length, bins, sign)
    factors = range(min(math.isqrt(length), MAX_DIRECT_LENGTH), 1, -1)
    factor = next((factor for factor in factors if length % factor == 0), None)
    if factor is None:
        return _as_convolution(x, length, bins, sign)
    return narrow(_in_two_steps(x, factor, length // factor, sign), -2, 0, bins)


def _directly(x: Tensor, length: int, bins: int, sign: int) -> Tensor:
    *batch, samples, parts = x.shape
    twiddles = _roots(sign * np.outer(np.arange(int(samples)), np.arange(bins)), length)
    for_each_part = np.stack([twiddles, 1j * twiddles][: int(parts)], axis=1)
    matrix = reshape(_complex(for_each_part, x.dtype), [samples * parts, bins * 2])
    return reshape(matmul(reshape(x, [*batch, samples * parts]), matrix), [*batch, bins, 2])


def _in_two_steps(x: Tensor, rows: int, columns: int, sign: int) -> Tensor:
    """Cooley and Tukey's way: lay the samples out as a table, and transform along both axes."""
    *batch, samples, parts = x.shape
    length = rows * columns
    table = reshape(pad(x, [0, 0], [length - samples, 0]), [*batch, rows, columns, parts])
    table = _transform(move_axis(table, -3, -2), rows, rows, sign)
    table = _times(table, _roots(sign * np.outer(np.arange(columns), np.arange(rows)), length))
    table = _transform(move_axis(table, -3, -2), columns, columns, sign)
    return reshape(move_axis(table, -3, -2), [*batch, length, 2])


def _as_convolution(x: Tensor, length: int, bins: int, sign: int) -> Tensor:
    """Bluestein's way, for a length without small factors: convolve with a chirp."""
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    size = 1 << (2 * length - 1).bit_length()
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(_times(x, chirp[: int(x.shape[-2])]), size, size, -1)
    convolved = _transform(_times(spectrum, np.fft.fft(kernel) / size), size, bins, 1)
    return _times(convolved, chirp[:bins])


def _roots(powers: Array, order: int) -> Array:
    """Powers of a root of unity. Whole quarter turns are exact, so that what should cancel does."""
    quarters, rest = np.divmod(4 * (powers % order), order)
    return np.asarray(np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / order))


def _complex(values: Array, dtype: DType) -> Tensor:
    return constant(np.stack([values.real, values.imag], axis=-1), dtype)


def _times(x: Tensor, factors: Array) -> Tensor:
    result = narrow(x, -1, 0, 1) * _complex(factors, x.dtype)
    if x.shape[-1] == 1:
        return result
    return result + narrow(x, -1, 1, 1) * _complex(1j * factors, x.dtype)
