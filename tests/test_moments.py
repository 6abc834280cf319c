"""Normalisations of long rows, whose statistics take one pass."""

import numpy as np
import pytest

from onnx2gpu.planner.kernels import convolution
from onnx2gpu.planner.kernels.reduce import rows_of
from tests.oracle import check, configurations, const, formula, node, normal
from tests.planning import kernels_of

CHANNELS, GROUPS, SIDE = 12, 2, 28
GAINS = const(np.ones(CHANNELS, np.float32)), const(np.zeros(CHANNELS, np.float32))


def features(width=SIDE):
    return node("Conv", normal(1, 8, SIDE, width), const(normal(CHANNELS, 8, 1, 1, scale=0.3)))


def group_norm(x):
    return node("GroupNormalization", x, *GAINS, num_groups=GROUPS)


def as_pytorch_exports(x):
    rows = node("Reshape", x, const(np.array([0, GROUPS, -1])))
    y = node("InstanceNormalization", rows, const(normal(GROUPS)), const(normal(GROUPS)))
    return node("Reshape", y, node("Shape", x))


def families(result):
    return [kernel.family for kernel in kernels_of(result)]


def wide(images=1, side=48, channels=32, kernel=3, x=None):
    weights = const(normal(channels, 32, kernel, kernel, scale=0.1))
    x = normal(images, 32, side, side) if x is None else x
    y = node("Conv", x, weights, pads=[kernel // 2] * 4)
    return node("GroupNormalization", y, *[const(normal(channels))] * 2, num_groups=4)


def upsampled(side):
    scales = [1.0, 1.0, 2.0, 2.0]
    return node(
        "Resize", normal(1, 32, side, side), None, scales, nearest_mode="round_prefer_floor"
    )


@pytest.mark.parametrize("spelling", [group_norm, as_pytorch_exports])
def test_a_product_takes_the_moments_of_its_channels(spelling):
    assert families(spelling(features())) == ["matmul", "join rounded", "elementwise"]


@pytest.mark.parametrize(
    "result",
    [wide(2, 256), wide(2, 32, kernel=1), wide(x=upsampled(16))],
    ids=["halo", "batch", "phases"],
)
def test_the_tensor_is_read_only_to_normalise_it(result):
    assert "moments" not in families(result)


def test_tiles_that_span_images_leave_it_to_a_pass_in_vectors_of_channels():
    (reader,) = (x for x in kernels_of(wide(2, 33, kernel=1)) if x.family == "moments")
    assert rows_of(reader).width == 8


@pytest.mark.slow
@configurations("fp16", "fp32", "limbs")
@pytest.mark.parametrize(
    "result",
    [wide(2, 27, 40), wide(2, 32, kernel=1), wide(2, 33, kernel=1), wide(x=upsampled(13))],
    ids=["halo", "batch", "own-pass", "phases"],
)
def test_values(result, precision, monkeypatch):
    for threshold in ("MIN_PRODUCTS_PER_CORE", "MIN_PIXELS"):
        monkeypatch.setattr(convolution, threshold, 0)
    check(result, precision=precision)


@configurations("fp16", "no-subgroups")
def test_open_sizes(precision):
    check(as_pytorch_exports(features("w")), sizes=[{"w": 29}, {"w": 40}], precision=precision)


def test_an_input_may_be_read_for_its_moments_alone():
    x = normal(2, CHANNELS, SIDE, SIDE * 8)
    deviations = node("Sub", x, node("ReduceMean", x, [1, 2, 3]))
    variance = node("ReduceMean", node("Mul", deviations, deviations), [1, 2, 3])
    assert families(variance)[:2] == ["moments", "join"]
    check(variance)


def test_a_large_mean_and_an_outlier_cost_no_digits():
    x = (np.random.default_rng(0).normal(size=(1, CHANNELS, SIDE, 29)) + 1000).astype(np.float32)
    x[0, 0, 0, 0] = 0

    def exact(x):
        rows = x.astype(np.float64).reshape(GROUPS, -1)
        y = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        return y.reshape(x.shape).astype(np.float32)

    check(group_norm(x), oracle=formula(exact), tolerance=(0, 3e-4))
