"""ONNX Runtime has these operators only for GPUs, so formulas stand in for it."""

import math

import numpy as np
import pytest

from tests.oracle import check, formula, node, normal


def test_nhwc_conv():
    def expected(x, weights, bias):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 2), (1, 2))[:, ::2]
        return np.einsum("nhwcij,mijc->nhwm", windows, weights) + bias

    operands = normal(2, 7, 6, 4), normal(5, 3, 2, 4), normal(5)
    check(node("com.microsoft.NhwcConv", *operands, strides=[2, 1]), oracle=formula(expected))


def normalized(x, gamma, beta):
    groups = x.reshape(2, -1, 3, 2)
    mean, variance = groups.mean((1, 3), keepdims=True), groups.var((1, 3), keepdims=True)
    return ((groups - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape) * gamma + beta


def test_group_norm_with_channels_first():
    def expected(x, gamma, beta):
        return np.moveaxis(normalized(np.moveaxis(x, 1, -1), gamma, beta), -1, 1)

    operands = normal(2, 6, 4, 5), normal(6), normal(6)
    norm = node("com.microsoft.GroupNorm", *operands, groups=3, activation=0, channels_last=0)
    check(norm, oracle=formula(expected))


@pytest.mark.parametrize("skip_shape", [(2, 6), (2, 4, 5, 6)])
def test_skip_group_norm(skip_shape):
    def expected(x, gamma, beta, skip, bias):
        total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
        y = normalized(total, gamma, beta)
        return y / (1 + np.exp(-y)), total

    operands = normal(2, 4, 5, 6), normal(6), normal(6), normal(*skip_shape), normal(6)
    norm = node("com.microsoft.SkipGroupNorm", *operands, groups=3, activation=1, outputs=2)
    check(norm, oracle=formula(expected))


def test_bias_split_gelu_and_bias_add():
    def expected(x, first_bias, second_bias, skip):
        value, gate = np.split(x + first_bias, 2, -1)
        erf = np.vectorize(math.erf, [np.float32])(gate / math.sqrt(2))
        return value * gate * (1 + erf) / 2 + second_bias + skip

    gated = node("com.microsoft.BiasSplitGelu", normal(2, 3, 8), normal(8))
    total = node("com.microsoft.BiasAdd", gated, normal(4), normal(2, 3, 4))
    check(total, oracle=formula(expected))
