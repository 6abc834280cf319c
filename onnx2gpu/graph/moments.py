"""The statistics of a normalisation, taken in one pass."""

from typing import NamedTuple

from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import View
from onnx2gpu.graph.sizes import Shape, product
from onnx2gpu.graph.tensor import Tensor

MEAN, VARIANCE, SCALE = range(3)
"""The planes of `Moments`."""


class Use(NamedTuple):
    """What a normalisation does with its moments."""

    epsilon: float
    is_centred: bool
    """If not, it subtracts no mean, and its variance is the mean of the squares."""
    is_folded: bool
    """Whether products read its input in half precision, and normalise their own results."""


class Moments(Tensor):
    """Of a tensor along some axes, and over each `group` of neighbouring rows.

    The scale is 1 over the root of the variance and the epsilon.
    """

    def __init__(self, x: Tensor, axes: tuple[int, ...], group: int, use: Use) -> None:
        rows = product(n for axis, n in enumerate(x.shape) if axis not in axes)
        super().__init__((SCALE + 1, rows // group), FLOAT32, x)
        self.axes, self.group, self.use = axes, group, use

    @property
    def kept(self) -> Shape:
        """The shape of the rows, before they are grouped."""
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.inputs[0].shape))

    @property
    def is_folded(self) -> bool:
        return self.use.is_folded


class Plane(View):
    def __init__(self, moments: Moments, number: int) -> None:
        super().__init__(moments, moments.shape[1:], lambda position: (number, *position))
        self.number = number
