"""A state that is multiplied by the same weights at every step, as in an LSTM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.movement import move_axis, pad, reshape
from onnx2gpu.graph.tensor import Tensor

Scalars: TypeAlias = Sequence[Tensor]

LANES = 4
"""Rows of weights are cut into columns this wide, in which neighbouring units lie side by side."""


@dataclass(frozen=True)
class Phase:
    """Part of a step: one vector of the state times some gates' weights, and what follows."""

    source: int
    gates: range
    targets: tuple[int, ...]
    """The vectors that it replaces. No other phase does."""
    update: Callable[[Scalars, Scalars, Scalars], Scalars]
    """From one unit's products, inputs (one for every gate) and state to its `targets`."""


class Recurrence(Tensor):
    """The state after each step: [steps, directions, batch, vectors, units].

    Args:
        inputs: [steps, directions, batch, gates, units].
        weights: [directions, gates, units, units].
        initial: [directions, batch, vectors, units]. The vectors that phases replace come
            first, and the result has only those.
    """

    def __init__(
        self, inputs: Tensor, weights: Tensor, initial: Tensor, phases: Sequence[Phase]
    ) -> None:
        changing = sum(len(phase.targets) for phase in phases)
        shape = (*inputs.shape[:3], changing, inputs.shape[-1])
        rows = pad(weights, [0], [-weights.shape[-1] % LANES])
        columns = move_axis(reshape(rows, [*weights.shape[:-1], -1, LANES]), -2, -3)
        super().__init__(shape, initial.dtype, inputs, Packed(columns, -1, rereads=1), initial)
        self.phases = phases
