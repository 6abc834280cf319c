"""Large convolutions keep a tile of their input in shared memory."""

import numpy as np
import pytest

from onnx2gpu.planner.kernels import convolution
from tests.oracle import case, check, configurations, const, knows_layouts, node, normal, table
from tests.planning import kernels_of, pick_tiles


def conv(x, channels, outputs, *kernel, **attributes):
    weights = const(normal(outputs, channels, *kernel, scale=(channels * np.prod(kernel)) ** -0.5))
    return node("Conv", x, weights, const(normal(outputs)), **attributes)


def widened(channels, *shape):
    """Halves, channels-last."""
    return conv(normal(shape[0], 8, *shape[1:]), 8, channels, *[1] * len(shape[1:]))


def residual(x, channels):
    return node(
        "Add", x, conv(node("LeakyRelu", x), channels, channels, 5, pads=[6, 6], dilations=[3])
    )


CONVOLUTIONS = {
    "ragged": node("Relu", conv(widened(96, 2, 11, 19), 96, 20, 3, 3, pads=[1, 0, 2, 1])),
    "one-axis": residual(widened(32, 1, 150), 32),
}
MORE = {
    "plain-input": conv(normal(1, 32, 9, 9), 32, 3, 3, 2, dilations=[2, 1]),
    "joined": conv(node("Concat", widened(32, 1, 9, 9), widened(64, 1, 9, 9), axis=1), 96, 8, 3, 3),
    "transposed": node(
        "ConvTranspose", widened(32, 1, 7, 9), const(normal(32, 8, 6, 6, scale=0.1)), strides=[2, 2]
    ),
    "open": case(
        conv(widened(32, "n", "h", "w"), 32, 16, 3, 3, pads=[1] * 4),
        sizes=[{"n": 1, "h": 12, "w": 17}, {"n": 2, "h": 9, "w": 21}],
    ),
}


@pytest.fixture
def always(monkeypatch):
    """Every convolution that could have a halo has one. Gives the tiles that they take."""
    monkeypatch.setattr(convolution, "MIN_PRODUCTS_PER_CORE", 0)
    monkeypatch.setattr(convolution, "MIN_PIXELS", 0)
    taken = []

    def choose(wanted=lambda _: True):
        def pick(problem, candidates):
            if not isinstance(problem, convolution.Problem):
                return candidates[0]
            taken.append(next(filter(wanted, candidates), candidates[-1]))
            return taken[-1]

        pick_tiles(monkeypatch, pick)

    yield choose
    assert bool(taken) == knows_layouts()


@configurations("fp16", slow=["limbs"])
@table(CONVOLUTIONS)
def test_values(row, always, precision):
    always()
    row.check(precision=precision)


@pytest.mark.slow
@table(MORE)
def test_more_values(row, always):
    always()
    row.check(precision="fp16")


WANTED = {
    "split": lambda tile: tile.splits > 1,
    "warps-share-channels": lambda tile: tile.warps[2] > 1,
    "uneven": lambda tile: tile.rows % tile.width,
}


@pytest.mark.slow
@pytest.mark.parametrize("wanted", WANTED.values(), ids=WANTED)
def test_other_tiles(always, wanted):
    always(wanted)
    check(conv(widened(160, 1, 7, 11), 160, 12, 3, 3, pads=[1] * 4), precision="fp16")


@pytest.mark.parametrize(
    ("channels", "side", "attributes", "family"),
    [
        (64, 128, {}, "convolution"),
        (64, 16, {}, "matmul"),
        (1024, 32, {}, "matmul"),
        (48, 128, {}, "matmul"),
        (64, 256, {"strides": [2, 2]}, "matmul"),
    ],
)
def test_which_have_one(channels, side, attributes, family):
    y = conv(widened(channels, 1, side, side), channels, 64, 3, 3, **attributes)
    assert kernels_of(y)[-1].family == family
