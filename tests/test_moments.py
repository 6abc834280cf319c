"""Normalisations of long rows, whose statistics take one pass."""

import numpy as np
import pytest

from onnx2gpu.graph.reduction import Moments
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


@pytest.mark.parametrize("spelling", [group_norm, as_pytorch_exports])
def test_statistics_read_the_tensor_once_in_vectors_of_channels(spelling):
    convolution, *others, _ = kernels_of(spelling(features()))
    (reader,) = (x for x in others if convolution.result in x.operands)
    assert isinstance(reader.result, Moments)
    assert rows_of(reader).width == 8


@configurations("fp16", "no-subgroups")
def test_open_sizes(precision):
    check(as_pytorch_exports(features("w")), sizes=[{"w": 29}, {"w": 40}], precision=precision)


def test_a_large_mean_and_an_outlier_cost_no_digits():
    x = (np.random.default_rng(0).normal(size=(1, CHANNELS, SIDE, 29)) + 1000).astype(np.float32)
    x[0, 0, 0, 0] = 0

    def exact(x):
        rows = x.astype(np.float64).reshape(GROUPS, -1)
        y = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        return y.reshape(x.shape).astype(np.float32)

    check(group_norm(x), oracle=formula(exact), tolerance=(0, 3e-4))
