import math

import numpy as np
import pytest

from tests.oracle import case, check, configurations, formula, node, normal, table, uniform

MAGNITUDES = np.float32([1e-30, 1e-12, 1e-5, 1e-2, 1, 3, 20, 80, 100, 1e4, 1e13, 1e30, 3e38])
X = normal(3, 4, 21, scale=3)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


EXACT = {
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Swish": lambda x: x * sigmoid(x),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
}

ROWS = {
    "defaults": case(
        *(
            node(name, X)
            for name in ("Relu", "LeakyRelu", "ThresholdedRelu", "Selu", "HardSigmoid", "Shrink")
        )
    ),
    "attributes": case(
        node("LeakyRelu", X, alpha=1.5),
        node("Elu", X, alpha=2.0),
        node("Selu", X, alpha=2.0, gamma=3.0),
        node("Celu", X, alpha=0.5),
        node("HardSigmoid", X, alpha=0.5, beta=0.6),
        node("Gelu", X, approximate="tanh"),
    ),
    "smooth": case(*(node(name, X) for name in EXACT), opset=24),
    "prelu": node("PRelu", X, normal(4, 1)),
    "integers": case(
        node("Relu", uniform(-9, 9, 20, dtype=np.int32)),
        node("Shrink", uniform(-9, 9, 20, dtype=np.int32), bias=1.5, lambd=2.5),
        opset=14,
    ),
}


@configurations("fp32", "fp16")
@table(ROWS)
def test_activation(row, precision):
    row.check(precision=precision)


@pytest.mark.parametrize("name", EXACT)
def test_tiny_and_huge_arguments_keep_their_digits(name):
    exact = formula(lambda x: EXACT[name](x.astype(np.float64)).astype(np.float32))
    x = np.concatenate([MAGNITUDES, -MAGNITUDES])
    check(node(name, x), opset=24, oracle=exact, tolerance=(1e-4, 1e-36))


def test_nan_passes_through():
    x = np.float32([np.nan, 1])
    names = ("Relu", "LeakyRelu", "Elu", "Softplus", "HardSigmoid", "Gelu")
    results = (node("IsNaN", node(name, x)) for name in names)
    check(*results, oracle=formula(lambda x: (np.isnan(x),) * len(names)))
