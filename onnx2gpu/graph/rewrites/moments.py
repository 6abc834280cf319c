"""Takes the mean and the variance of long rows in one pass, however they were spelled.

A group norm's rows mix channels with pixels, so no vector runs along or across them in a tensor
that is channels-last. The pass is therefore by channel, and small sums join those of each group.
"""

from collections.abc import Callable, Sequence

from onnx2gpu.graph.dtypes import FLOAT32, is_computed_in_float32
from onnx2gpu.graph.movement import Reshape, replaced, reshape
from onnx2gpu.graph.reduction import Moments, Reduce
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.sizes import Size, hint, product, same
from onnx2gpu.graph.tensor import Elementwise, Tensor, ancestry, cast

MIN_CHANNEL_LENGTH = 16
"""The moments of shorter channels would be nearly as much to read as the tensor."""


def gather_moments(outputs: Sequence[Tensor], is_long: Callable[[Reduce], bool]) -> list[Tensor]:
    """`is_long` tells from a sum whether its rows are too long for one kernel to normalise."""
    sums: set[Tensor] = set()
    for squares in ancestry(outputs):
        if (total := _total_behind(squares)) is not None and is_long(total):
            sums |= {total, squares}
    channels_of: dict[Tensor, _Channels] = {}

    def from_moments(node: Tensor) -> Tensor:
        assert isinstance(node, Reduce)
        centre = _centre(node)
        if centre is not None and (channels := channels_of.get(centre.inputs[0])):
            # With a mean of its own, this kernel need not wait for the other.
            return channels.squares(centre.with_inputs([channels.total(), centre.inputs[1]]))
        channels = _Channels(node)
        channels_of[total := channels.total()] = channels
        return total

    return rewrite(outputs, from_moments, only=sums) if sums else list(outputs)


def by_channel(total: Reduce) -> tuple[Tensor, tuple[int, ...]]:
    """What a sum reads before it was reshaped, and the last axes of that which fit in a row."""
    source = x = total.inputs[0]
    while isinstance(source, Reshape) or _is_widening(source):
        source = source.inputs[0]
    if total.axes == tuple(range(total.axes[0], x.rank)):
        row = product(x.shape[total.axes[0] :])
        for first in range(source.rank):
            length = product(source.shape[first:])
            if same(row % length, 0) and hint(length) >= MIN_CHANNEL_LENGTH:
                return source, tuple(range(first, source.rank))
    return x, total.axes


class _Channels:
    """The moments of the channels in each row of a sum, along the first of its axes."""

    def __init__(self, total: Reduce) -> None:
        source, axes = by_channel(total)
        moments = Moments(cast(source, FLOAT32), axes)
        self.axes = total.axes
        self.length: Size = product(source.shape[axis] for axis in axes)
        row = product(total.inputs[0].shape[axis] for axis in total.axes)
        shape = replaced(total.shape, total.axes[0], row // self.length)
        self.means = reshape(moments.means, shape)
        self.variances = reshape(moments.variances, shape)

    def total(self) -> Tensor:
        return self._sum(self.means)

    def squares(self, centre: Tensor) -> Tensor:
        deviations = self.means - centre
        return self._sum(self.variances + deviations * deviations)

    def _sum(self, means: Tensor) -> Tensor:
        # A reduction even of one channel, since that is where half precision is checked.
        return Reduce("add", means, self.axes) * self.length


def _total_behind(squares: Tensor) -> Reduce | None:
    """If it sums the squares of deviations from a mean, the sum that this mean is made of."""
    centre = _centre(squares)
    if centre is None or not isinstance(total := centre.inputs[0], Reduce):
        return None
    assert isinstance(squares, Reduce)
    x = squares.inputs[0].inputs[0].inputs[0]
    is_alike = (total.combiner, total.axes) == ("add", squares.axes) and total.inputs[0] is x
    return total if is_alike and x.dtype == FLOAT32 else None


def _centre(squares: Tensor) -> Tensor | None:
    """If it is `sum((x - a / n) ** 2)` for some number `n`, that quotient."""
    match squares:
        case Reduce(combiner="add", inputs=(Elementwise(function="mul", inputs=(first, second)),)):
            match first:
                case Elementwise(function="sub", inputs=(_, Elementwise(function="div") as centre)):
                    return centre if first is second and not centre.inputs[1].rank else None
    return None


def _is_widening(x: Tensor) -> bool:
    is_cast = isinstance(x, Elementwise) and x.function == "cast" and x.dtype == FLOAT32
    return is_cast and is_computed_in_float32(x.inputs[0].dtype)
