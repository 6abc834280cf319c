"""ONNX Runtime runs little of these opsets, so the expected results are from their schemas."""

import numpy as np
import pytest

from tests.oracle import case, check_refused, const, formula, node, normal, table, uniform

X = normal("n", 3, 3, 3)
"""Its axes have one length, so that an operand which follows the wrong one still fits."""
OPEN = [{"n": 3}, {"n": 1}]
POSITIVE = uniform(1, 2, 3)


def early(opset, result, function):
    return case(result, opset=opset, sizes=OPEN, oracle=formula(function))


def normalized(x, scale, bias, mean, variance):
    scale, bias, mean, variance = (v[:, None, None] for v in (scale, bias, mean, variance))
    return (x - mean) / np.sqrt(variance + np.float32(1e-5)) * scale + bias


STATISTICS = normal(3), normal(3), normal(3), POSITIVE

ROWS = {
    "axis": early(
        6, node("Add", X, normal(3), broadcast=1, axis=1), lambda a, b: a + b[:, None, None]
    ),
    "two-axes": early(
        1,
        node("Sub", X, normal(3, 3), broadcast=1, axis=1, consumed_inputs=[0, 0]),
        lambda a, b: a - b[..., None],
    ),
    "last-axes": early(6, node("Mul", X, normal(3, 3), broadcast=1), np.multiply),
    "one-element": early(6, node("Div", X, uniform(1, 2, 1, 1), broadcast=1, axis=3), np.divide),
    "pow": early(
        6,
        node("Pow", uniform(1, 2, 3, 3), POSITIVE, broadcast=1, axis=0),
        lambda a, b: a ** b[:, None],
    ),
    "greater": early(
        6, node("Greater", X, normal(3), broadcast=1, axis=2), lambda a, b: a > b[:, None]
    ),
    "prelu": early(
        6, node("PRelu", X, normal(3)), lambda x, a: np.where(x < 0, x * a[:, None, None], x)
    ),
    "shared-slope": early(1, node("PRelu", X, normal(1)), lambda x, a: np.where(x < 0, x * a, x)),
    "gemm": early(
        6,
        node("Gemm", normal("n", 4), normal(3, 4), normal(3), broadcast=1, transB=1),
        lambda a, b, c: a @ b.T + c,
    ),
    "batch-norm": early(1, node("BatchNormalization", X, *STATISTICS), normalized),
    "batch-norm-in-test-mode": early(
        6, node("BatchNormalization", X, *STATISTICS, is_test=1, outputs=5)[0], normalized
    ),
    "dropout": early(6, node("Dropout", X, is_test=1), lambda x: x),
    "upsample": early(
        6,
        node("Upsample", X, height_scale=2.0, width_scale=3.0),
        lambda x: x.repeat(2, 2).repeat(3, 3),
    ),
    "cast": early(5, node("Cast", normal(9, scale=9), to="INT32"), np.int32),
    "tile": early(5, node("Tile", X, const(2.0), const(1.0)), lambda x: np.tile(x, [1, 2, 1, 1])),
    "reshape": early(4, node("Reshape", X, shape=[0, -1]), lambda x: x.reshape(-1, 27)),
    "concat": early(3, node("Concat", X, X), lambda x: np.concatenate([x, x], 1)),
    "pad": early(
        1,
        node("Pad", normal(2, 3), paddings=[0, 1, 2, 0]),
        lambda x: np.pad(x, [(0, 2), (1, 0)]),
    ),
    "split": early(
        1,
        node("Split", X, const([1.0, 2.0]), axis=1, outputs=2),
        lambda x: (x[:, :1], x[:, 1:]),
    ),
    "lp-pool": early(
        1,
        node("GlobalLpPool", X, p=1.5),
        lambda x: (abs(x) ** 1.5).sum((2, 3), keepdims=True) ** (1 / 1.5),
    ),
    "selu": early(5, node("Selu", X), lambda x: 1.0507 * np.where(x > 0, x, 1.6732 * np.expm1(x))),
}


@table(ROWS)
def test_early_opsets(row):
    row.check()


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (node("Dropout", normal(2), is_test=0), "training"),
        (node("BatchNormalization", normal(2, 3), *STATISTICS, is_test=0), "training"),
        (node("Add", normal(2, 3), normal(3, 2), broadcast=1, axis=1), "does not fit"),
    ],
)
def test_refusals(result, cause):
    check_refused(result, cause, opset=6)
