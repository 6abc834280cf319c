"""DequantizePacked: the block formats of GGUF files, except those built on large codebooks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, INT32, UINT8, UINT32, DType
from onnx2gpu.graph.movement import concat, narrow, reshape, take, unsqueeze
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, full
from onnx2gpu.importer.operators.arguments import element_type
from onnx2gpu.importer.operators.packed import unpack
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FLOAT4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_FLOAT4_LEVELS = [*_FLOAT4_MAGNITUDES, *(-magnitude for magnitude in _FLOAT4_MAGNITUDES)]


@dataclass(frozen=True)
class Blocks:
    """Reads the same field of every block, as [blocks, values]."""

    data: Tensor

    def codes(self, start: int, size: int, bits: int = 8, run: int = 1) -> Tensor:
        return cast(unpack(narrow(self.data, 1, start, size), bits, run), INT32)

    def signed(self, start: int, size: int) -> Tensor:
        return (self.codes(start, size) ^ 128) - 128

    def real(self, start: int, dtype: DType = FLOAT16) -> Tensor:
        word = constant(0, UINT32)
        for i in range(dtype.itemsize):
            word = word | apply("shift_left", cast(self.codes(start + i, 1), UINT32), 8 * i)
        word = cast(word, np.dtype(f"u{dtype.itemsize}"))
        return cast(apply("bitcast", word, dtype=dtype), FLOAT32)


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale and offset serves an equal share of a block's codes."""
    groups = reshape(cast(codes, FLOAT32), [*scales.shape, -1]) * unsqueeze(scales, -1)
    return groups if offsets is None else groups + unsqueeze(offsets, -1)


def _levels(table: Sequence[float], codes: Tensor) -> Tensor:
    return take(constant(table, FLOAT32), codes, 0)


def _five_bits(b: Blocks, start: int) -> Tensor:
    return b.codes(start + 4, 16, 4, 16) + 16 * b.codes(start, 4, 1)


def _q2_k(b: Blocks) -> Tensor:
    pairs = b.codes(0, 16)
    scales, offsets = cast(pairs % 16, FLOAT32), cast(pairs / 16, FLOAT32)
    return _scaled(b.codes(16, 64, 2, 32), b.real(80) * scales, -b.real(82) * offsets)


def _q3_k(b: Blocks) -> Tensor:
    codes = b.codes(32, 64, 2, 32) + 4 * b.codes(0, 32, 1, 32) - 4
    scales = b.codes(96, 8, 4, 8) + 16 * b.codes(104, 4, 2, 4) - 32
    return _scaled(codes, b.real(108) * cast(scales, FLOAT32))


def _q4_k(b: Blocks, five_bits: bool = False) -> Tensor:
    def six_bit_factors(start: int, nibbles: Tensor) -> Tensor:
        first = b.codes(start, 4)
        return cast(concat([first % 64, nibbles + first / 64 * 16], 1), FLOAT32)

    codes = b.codes(48 if five_bits else 16, 128, 4, 32)
    if five_bits:
        codes = codes + 16 * b.codes(16, 32, 1, 32)
    scales = b.real(0) * six_bit_factors(4, b.codes(12, 4) % 16)
    return _scaled(codes, scales, -b.real(2) * six_bit_factors(8, b.codes(12, 4) / 16))


def _q6_k(b: Blocks) -> Tensor:
    codes = b.codes(0, 128, 4, 64) + 16 * b.codes(128, 64, 2, 32) - 32
    return _scaled(codes, b.real(208) * cast(b.signed(192, 16), FLOAT32))


def _iq4_xs(b: Blocks) -> Tensor:
    scales = b.codes(4, 4, 4) + 16 * b.codes(2, 2, 2) - 32
    levels = _levels(_NONLINEAR_LEVELS, b.codes(8, 128, 4, 16))
    return _scaled(levels, b.real(0) * cast(scales, FLOAT32))


def _tq1_0(b: Blocks) -> Tensor:
    def ternary(start: int, size: int, count: int) -> Tensor:
        """A byte is a fraction of 256, and these are its first digits in base 3."""
        powers = constant(3 ** np.arange(count)[:, None], INT32)
        digits = unsqueeze(b.codes(start, size), 1) * powers % 256 * 3 / 256
        return reshape(digits, [-1, count * size])

    digits = concat([ternary(0, 32, 5), ternary(32, 16, 5), ternary(48, 4, 4)], 1)
    return _scaled(digits - 1, b.real(52))


def _mxfp4(b: Blocks) -> Tensor:
    # The largest scale is a float32 only when halved.
    halves = _levels([2.0 ** (code - 128) for code in range(256)], b.codes(0, 1))
    return _scaled(2 * _levels(_FLOAT4_LEVELS, b.codes(1, 16, 4, 16)), halves)


def _nvfp4(b: Blocks) -> Tensor:
    # Scales have four bits of exponent and three of fraction, and no sign.
    table = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(128)]
    scales = _levels([*table[:-1], 0, *table], b.codes(0, 4))
    return _scaled(_levels(_FLOAT4_LEVELS, b.codes(4, 32, 4, 8)), scales)


def _iq4_nl(b: Blocks) -> Tensor:
    return _scaled(_levels(_NONLINEAR_LEVELS, b.codes(2, 16, 4, 16)), b.real(0))


FORMATS: dict[str, tuple[int, int, Callable[[Blocks], Tensor]]] = {
    "gguf:q1_0": (128, 18, lambda b: _scaled(2 * b.codes(2, 16, 1) - 1, b.real(0))),
    "gguf:q2_0": (64, 18, lambda b: _scaled(b.codes(2, 16, 2) - 1, b.real(0))),
    "gguf:q4_0": (32, 18, lambda b: _scaled(b.codes(2, 16, 4, 16) - 8, b.real(0))),
    "gguf:q4_1": (32, 20, lambda b: _scaled(b.codes(4, 16, 4, 16), b.real(0), b.real(2))),
    "gguf:q5_0": (32, 22, lambda b: _scaled(_five_bits(b, 2) - 16, b.real(0))),
    "gguf:q5_1": (32, 24, lambda b: _scaled(_five_bits(b, 4), b.real(0), b.real(2))),
    "gguf:q8_0": (32, 34, lambda b: _scaled(b.signed(2, 32), b.real(0))),
    "gguf:q8_1": (32, 36, lambda b: _scaled(b.signed(4, 32), b.real(0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, _q4_k),
    "gguf:q5_k": (256, 176, partial(_q4_k, five_bits=True)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _scaled(b.signed(4, 256), b.real(0, FLOAT32))),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _scaled(b.codes(0, 64, 2, 32) - 1, b.real(64))),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}
"""For each format: the values in a block, its bytes, and how to decode it."""


@operator("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    if format not in FORMATS:
        raise UnsupportedError(f"the format {format!r} is not supported")
    values, size, decode = FORMATS[format]
    count = math.prod(shape) // values
    if not shape or shape[-1] % values or x.dtype != UINT8 or x.shape != (count * size,):
        raise ModelError(f"{x.dtype} {list(x.shape)} is not a {format} tensor of {list(shape)}")
    if not count:
        return full(shape, 0, element_type(output_dtype))
    decoded = decode(Blocks(reshape(x, [count, size])))
    return cast(reshape(decoded, shape), element_type(output_dtype))
