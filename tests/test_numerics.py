"""The shaders' scalar functions against float64, and what becomes of NaN and infinity."""

import math
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import onnx2gpu
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import (
    Example,
    check,
    configurations,
    const,
    formula,
    node,
    onnx_runtime,
)

FLOAT32 = np.finfo(np.float32)
UNDERFLOW = 4 * float(FLOAT32.smallest_normal)
"""Devices may flush subnormal numbers to zero."""
EDGES = [0, 0.15, 0.5, 1, 2, 4, 10, 88.7, 89.4, 4096, *(n * math.pi / 2 for n in range(1, 9))]


def arguments():
    """From tiny to huge, densely among ordinary numbers and around where formulas change."""
    near = np.outer(EDGES, 1 + np.arange(-20, 21) * float(FLOAT32.eps))
    spread = np.geomspace(1e-37, float(FLOAT32.max), 8000), np.linspace(0, 12, 8000), near.ravel()
    positive = np.concatenate([*spread, [np.inf, np.nan]]).astype(np.float32)
    return np.concatenate([positive, -positive])


def run(result, precision=None):
    example = Example(result)
    example.declare_outputs([np.float32(0)])
    return onnx2gpu.Session(example.model, precision=precision).run(None, example.feeds())[0]


def assert_accurate(got, want, relative, x):
    with np.errstate(all="ignore"):
        rounded = want.astype(np.float32)
        close = np.abs(got - want) <= relative * np.abs(want) + UNDERFLOW
    right = close | (got == rounded) | (np.isnan(got) & np.isnan(want))
    assert right.all(), list(zip(x[~right], got[~right], want[~right], strict=True))[:8]


FUNCTIONS = {
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Log": np.log,
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Round": np.rint,
    "Floor": np.floor,
    "Sign": np.sign,
}
EXPONENTIALS = {
    "Exp": np.exp,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


@pytest.mark.parametrize("name", FUNCTIONS | EXPONENTIALS)
def test_function(name):
    x = arguments()
    with np.errstate(all="ignore"):
        want = (FUNCTIONS | EXPONENTIALS)[name](x.astype(np.float64))
    # Vulkan allows exp an error that grows with its argument.
    growth = np.fmin(np.abs(x), 100) if name in EXPONENTIALS else 0
    assert_accurate(run(node(name, x)), want, (16 + 2 * growth) * FLOAT32.eps, x)


@pytest.mark.parametrize("name", ["Exp", "Log", "Sigmoid"])
def test_function_on_a_device_with_a_careless_exp(name, own_device):
    own_device.capabilities = replace(own_device.capabilities, exp_is_total=False)
    test_function(name)


@pytest.mark.parametrize("name", ["Sin", "Cos", "Tan"])
def test_periodic_function(name):
    x = arguments()
    with np.errstate(all="ignore"):
        want = getattr(np, name.lower())(x.astype(np.float64))
    assert_accurate(run(node(name, x)), want, 16 * FLOAT32.eps, x)


def pairs():
    ordinary = [0, 1e-30, 1e-3, 0.3, 0.5, 0.999, 1, 1.001, 2, 2.5, 3, 7, 32, 33, 100, 1e6, 1e30]
    values = np.array([*ordinary, np.inf, np.nan], np.float32)
    values = np.concatenate([values, -values])
    return np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)


@pytest.mark.parametrize(
    ("name", "function"),
    [("Pow", np.power), ("Div", np.divide), ("Mod", np.fmod), ("Min", np.minimum)],
)
def test_function_of_two(name, function):
    both = pairs()
    with np.errstate(all="ignore"):
        want = function(*both.T.astype(np.float64))
        growth = np.fmin(np.abs(np.log(np.abs(want))), 100) if name == "Pow" else 0
    got = run(node(name, *both.T.copy(), **({"fmod": 1} if name == "Mod" else {})))
    assert_accurate(got, want, (32 + 4 * growth) * FLOAT32.eps, both)


def weights(*shape):
    """Positive, so that an infinity stays one."""
    return const(np.random.default_rng(0).uniform(0.1, 1, shape).astype(np.float32))


SPREADING = {
    "conv": lambda x: node("Conv", x, weights(5, 12, 3, 3), pads=[1] * 4),
    "conv-strided": lambda x: node("Conv", x, weights(20, 12, 1, 1), strides=[2, 2]),
    "depthwise": lambda x: node("Conv", x, weights(12, 1, 3, 3), group=12, pads=[1] * 4),
    "grouped": lambda x: node("Conv", x, weights(8, 3, 3, 3), group=4),
    "transposed": lambda x: node("ConvTranspose", x, weights(12, 3, 3, 3), strides=[2, 2]),
    "transposed-dilated": lambda x: node(
        "ConvTranspose",
        x,
        weights(12, 2, 2, 3),
        group=3,
        strides=[3, 2],
        dilations=[2, 2],
        pads=[1, 0, 2, 5],
        output_padding=[2, 1],
    ),
    "product": lambda x: node("MatMul", x, weights(7, 9)),
    "average": lambda x: node("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "sum": lambda x: node("ReduceSum", x, [1]),
    "softmax": lambda x: node("Softmax", x, axis=1),
    "attention": lambda x: node(
        "MatMul", node("Softmax", node("MatMul", x, weights(4, 12, 7, 6))), weights(4, 12, 6, 3)
    ),
    "running-total": lambda x: node("CumSum", x, 2),
}


@configurations("fp32", slow=["fp16", "limbs"])
@pytest.mark.parametrize("name", SPREADING)
def test_nan_and_infinity_reach_what_they_should(name, precision):
    x = np.random.default_rng(0).normal(size=(4, 12, 5, 7)).astype(np.float32)
    x[0, -1, -1, -1] = np.uint32(0x7FFFFFFF).view(np.float32)  # the NaN that GPUs make
    x[2, 0, 0, 0] = np.inf
    example = Example(SPREADING[name](x))
    (want,) = onnx_runtime(example.model, example.feeds())
    got = run(SPREADING[name](x), precision)
    spoiled = ~np.isfinite(want)
    np.testing.assert_allclose(got[~spoiled], want[~spoiled], atol=0.05)
    np.testing.assert_array_equal(got[spoiled], want[spoiled])


NAN_ROWS = np.array([[1, np.nan, 3] * 7, [1, 2, -np.inf] * 7, [np.inf, 0, 1] * 7], np.float32)
MASK = np.array([0, 0, 0, 1], np.float32)


@pytest.mark.parametrize(
    ("result", "function"),
    [
        (node("Relu", NAN_ROWS), lambda x: np.maximum(x, 0)),
        (node("Clip", NAN_ROWS, 0.0, 2.0), lambda x: np.clip(x, 0, 2)),
        (node("ReduceMax", NAN_ROWS, [1]), lambda x: x.max(1, keepdims=True)),
        (node("ReduceMin", NAN_ROWS, [0]), lambda x: x.min(0, keepdims=True)),
        (node("Mul", NAN_ROWS, 0.0), lambda x: x * 0),
        (node("Mul", NAN_ROWS.astype(float), const(np.float64(0))), lambda x: x * 0),
        (node("Mul", NAN_ROWS[:, :4], const(MASK)), lambda x: x * MASK),
        (node("Div", NAN_ROWS, NAN_ROWS), lambda x: x / x),
        (node("Div", 0.0, NAN_ROWS), lambda x: 0 / x),
        (node("Add", NAN_ROWS, node("Neg", NAN_ROWS)), lambda x: x - x),
        (node("Sub", NAN_ROWS, NAN_ROWS), lambda x: x - x),
        (node("Equal", NAN_ROWS, NAN_ROWS), lambda x: ~np.isnan(x)),
        (node("Not", node("Less", NAN_ROWS, 2.0)), lambda x: ~(x < 2)),
    ],
)
def test_nan_is_not_optimised_away(result, function):
    check(result, oracle=formula(function))


@configurations("fp32", "no-float16")
def test_a_cast_to_half_rounds_to_the_nearest_even(precision):
    ties = np.arange(1024, 2048, dtype=np.float32) + 0.5
    x = np.concatenate([arguments(), ties])
    if open_device().capabilities.float16:  # Its conversions may flush subnormal halves.
        x = x[~(np.abs(x) < np.finfo(np.float16).smallest_normal)]
    rounded = formula(lambda x: x.astype(np.float16))
    check(node("Cast", x, to=TensorProto.FLOAT16), oracle=rounded, tolerance=(0, 0))


def test_erf_plus_one_is_as_exact_as_a_float_near_one():
    x = np.array([*np.linspace(-6, 6, 999), 1e-20, 1e20, -1e20, np.inf, -np.inf, np.nan], "f4")
    want = [math.erfc(-value) for value in x.tolist()]
    np.testing.assert_allclose(run(node("Add", node("Erf", x), 1.0)), want, rtol=0, atol=3e-7)
