"""A convolution after a nearest upsample reads the small tensor, with fewer taps."""

import numpy as np
import pytest

from tests.oracle import case, const, node, normal, table
from tests.planning import kernels_of

CHANNELS = 8
IMAGE = normal(1, CHANNELS, 5, 6)


def upsampled(x=IMAGE, factor=2, conv=None, **resize):
    y = node("Resize", x, None, const(np.float32([1, 1, factor, factor])), **resize)
    weights = const(normal(16, CHANNELS, 3, 3, scale=0.1))
    return node("Conv", y, weights, **{"pads": [1] * 4, **(conv or {})})


def with_nan():
    x = np.ones((1, CHANNELS, 5, 6), np.float32)
    x[0, 3, 2, 2] = np.nan
    return x


TAPS = {
    "doubled": (upsampled(), 4),
    "tripled": (upsampled(factor=3), 4),
    "shifted": (upsampled(nearest_mode="floor"), 9),
    "strided": (upsampled(conv={"strides": [2, 2]}), 9),
}


@pytest.mark.parametrize(("result", "taps"), TAPS.values(), ids=TAPS)
def test_taps(result, taps):
    (product,) = (x for kernel in kernels_of(result) for x in kernel.anchors)
    assert product.inputs[0].shape[-1] == taps * CHANNELS


@table(
    {
        "open": case(
            upsampled(normal("n", CHANNELS, 5, "w"), conv={"pads": [0, 1, 3, 2]}),
            sizes=[{"n": 2, "w": 6}, {"n": 2, "w": 7}],
        ),
        "nan-doubled": upsampled(with_nan()),
        "nan-tripled": upsampled(with_nan(), factor=3),
    }
)
def test_values(row):
    row.check()
