"""Attention as one node, which no kernel ever stores the scores of."""

from onnx2gpu.graph.codes import Rounding
from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.tensor import Tensor


class Scores(Tensor):
    """Stands for the products of queries and keys, in the logits of an `Attention`."""


class Attention(Tensor):
    """The softmax of some logits along the keys, times the values.

    Args:
        queries: [..., M, D].
        keys: [..., N, D].
        values: [..., E, N].
        logits: [..., M, N]. An elementwise function of `Scores`, and of masks or biases.
        limit: If given, broadcasts to [..., M, 1]. From that key on a query's logits are minus
            infinity, so kernels need not read those keys.
        zero_if_blind: Whether a query whose logits are all minus infinity may give zeros, not NaN.
        rounding: If given, the values are multiplied by the weights' numbers of steps. Queries,
            keys and values are then such numbers too, and so halves hold all four exactly.
    """

    def __init__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        logits: Tensor,
        *limit: Tensor,
        zero_if_blind: bool = False,
        rounding: Rounding | None = None,
    ) -> None:
        shape = (*logits.shape[:-1], values.shape[-2])
        super().__init__(shape, values.dtype, queries, keys, values, logits, *limit)
        self.zero_if_blind, self.rounding = zero_if_blind, rounding

    @property
    def scores(self) -> MatMul:
        """The product of queries and keys, as it would be on its own."""
        return MatMul(self.inputs[0], self.inputs[1])

    @property
    def rounds(self) -> bool:
        return self.rounding is not None

    @property
    def limit(self) -> Tensor | None:
        return self.inputs[4] if len(self.inputs) > 4 else None
