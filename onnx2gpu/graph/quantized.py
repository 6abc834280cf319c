"""Weights that are quantised in blocks, and stay so until a kernel loads them."""

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import FLOAT16, UINT32
from onnx2gpu.graph.tensor import Tensor

QUAD = 4
"""So many rows lie side by side in memory, so that one load has the same word of each."""


class Dequantize(Tensor):
    """The matrix [N, K] of (code - zero) * scale.

    Args:
        words: [N, ...]. Unsigned integers that hold the codes, the first in the lowest bits.
        scales: [N, K / block].
        zeros: Likewise, or a scalar.
    """

    def __init__(
        self, words: Tensor, scales: Tensor, zeros: Tensor, bits: int, block: int, length: int
    ) -> None:
        inputs = (_interleaved(x) if x.rank else x for x in (words, scales, zeros))
        super().__init__((words.shape[0], length), scales.dtype, *inputs)
        self.bits, self.block = bits, block

    @property
    def codes_per_word(self) -> int:
        return 8 * self.inputs[0].dtype.itemsize // self.bits

    def is_whole(self, lanes: int) -> bool:
        """Whether a vector along K is whole 32-bit words of codes, with one scale."""
        divides = all(n % lanes == 0 for n in (self.block, int(self.shape[1])))
        return divides and self.inputs[0].dtype == UINT32 and self.codes_per_word <= lanes


def half_nibbles(x: Tensor, lanes: int) -> Dequantize | None:
    """A product's operand, if each of its vectors is a word of 4-bit codes for halves."""
    weights = x.inputs[0] if isinstance(x, Packed) else x
    if isinstance(weights, Dequantize) and (weights.bits, weights.dtype) == (4, FLOAT16):
        return weights if weights.is_whole(lanes) else None
    return None


def _interleaved(x: Tensor) -> Tensor:
    return Packed(x, 0, rereads=1, for_tiles=False, block=QUAD)
