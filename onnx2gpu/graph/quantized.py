"""Weights that are quantised in blocks, and stay so until a kernel loads them."""

from onnx2gpu.graph.contraction import Packed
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


def _interleaved(x: Tensor) -> Tensor:
    return Packed(x, 0, rereads=1, for_tiles=False, block=QUAD)
