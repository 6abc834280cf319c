"""Gives a normalisation its statistics from `Moments`, where that saves it a pass or a kernel.

A group norm's rows mix channels with pixels, so no vector runs along or across them in a tensor
that is channels-last. Its moments are therefore by channel, in groups.
"""

from collections.abc import Callable, Sequence

from onnx2gpu.graph.moments import MEAN, SCALE, VARIANCE, Moments, Plane, Use
from onnx2gpu.graph.movement import Reshape, reshape
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.rewrites.norm_folding import MayFold, folding_rules, readers_of
from onnx2gpu.graph.rewrites.norms import (
    Norm,
    find_norms,
    is_widening,
    number_of,
    row_length,
    users_of,
)
from onnx2gpu.graph.rewrites.rewriter import Rule, rewrite_each
from onnx2gpu.graph.sizes import hint, product, same
from onnx2gpu.graph.tensor import Tensor, ancestry

MIN_CHANNEL_LENGTH = 16
"""The moments of shorter channels would be nearly as much to read as the tensor."""


def take_moments(
    outputs: Sequence[Tensor], is_long: Callable[[Reduce], bool], may_fold: MayFold
) -> list[Tensor]:
    """`is_long` tells from a sum whether its rows are too long for one kernel to normalise."""
    users = users_of(order := ancestry(outputs))
    rules: dict[Tensor, Rule] = {}
    for norm in find_norms(order, users):
        readers = readers_of(norm, users, outputs, may_fold)
        total = None if norm.centre is None else norm.centre.inputs[0]
        if readers or (isinstance(total, Reduce) and is_long(total)):
            statistics = _Statistics(norm, is_folded=bool(readers))
            rules |= statistics.rules() | folding_rules(readers, statistics.planes_and_input)
    return rewrite_each(outputs, rules.get) if rules else list(outputs)


def by_channel(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...], int]:
    """A tensor before it was reshaped, the last axes of that which fit in a row, and how often."""
    while is_widening(x):
        x = x.inputs[0]
    source = x
    while isinstance(source, Reshape) or is_widening(source):
        source = source.inputs[0]
    if axes == tuple(range(axes[0], x.rank)):
        row = product(x.shape[axes[0] :])
        for first in range(source.rank):
            length = product(source.shape[first:])
            fits = same(row % length, 0) and isinstance(group := row // length, int)
            if fits and hint(length) >= MIN_CHANNEL_LENGTH:
                return source, tuple(range(first, source.rank)), int(group)
    return x, axes, 1


class _Statistics:
    """Rewrites the sums of one normalisation. The first of them makes the moments."""

    def __init__(self, norm: Norm, is_folded: bool) -> None:
        self.norm, self.use = norm, Use(norm.epsilon, norm.centre is not None, is_folded)
        self.planes: list[Tensor] = []

    def rules(self) -> dict[Tensor, Rule]:
        norm = self.norm
        rules: dict[Tensor, Rule] = dict.fromkeys(norm.divisions, self._divided)
        rules[norm.squares] = self._squares
        if norm.centre is not None:
            rules[norm.centre] = self._centre
        return rules

    def planes_and_input(self) -> tuple[Tensor | None, Tensor, Tensor]:
        return self.planes[MEAN] if self.use.is_centred else None, self.planes[SCALE], self.x

    def _take(self, x: Tensor) -> None:
        squares = self.norm.squares
        self.x, moments = x, Moments(*by_channel(x, squares.axes), self.use)
        self.planes = [reshape(Plane(moments, n), squares.shape) for n in (MEAN, VARIANCE, SCALE)]

    def _centre(self, centre: Tensor) -> Tensor:
        self._take(centre.inputs[0].inputs[0])
        return self.planes[MEAN]

    def _squares(self, squares: Tensor) -> Tensor:
        if not self.planes:
            self._take(squares.inputs[0].inputs[0])
        return self.planes[VARIANCE] * row_length(self.norm.squares)

    def _divided(self, division: Tensor) -> Tensor:
        dividend, scales = division.inputs[0], self.planes[SCALE]
        is_one = number_of(dividend) == 1 and dividend.rank <= scales.rank
        return scales if is_one else dividend * scales
