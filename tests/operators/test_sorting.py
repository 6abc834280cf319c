import ml_dtypes
import numpy as np
import pytest

from tests.oracle import (
    case,
    check,
    check_refused,
    configurations,
    formula,
    node,
    normal,
    table,
    uniform,
)

OPEN = [{"n": 2, "t": 9}, {"n": 3, "t": 700}, {"n": 1, "t": 5}, {"n": 2, "t": 5000}]
SPECIAL = np.float32([0, np.nan, -0.0, np.inf, -1e-40, -np.nan, 0, -np.inf, 1e-40, 3, -3])
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def top(x, k, **attributes):
    return node("TopK", x, k if isinstance(k, np.ndarray) else [k], outputs=2, **attributes)


def ties(*shape):
    return uniform(-20, 20, *shape, dtype=np.int32)


def stable(largest):
    def sort(x):
        ranks = np.unique(x if x.dtype.kind in "iu" else np.float64(x), return_inverse=True)[1]
        order = np.argsort(-ranks if largest else ranks, kind="stable")
        return x[order], order

    return formula(sort)


KERNELS = {
    "one-block": top(normal(3, 100), 7)[0],
    "merges": top(normal(2, 20_000), 30, largest=0)[0],
}

ROWS = {
    "open": case(top(ties("n", "t"), 5), sizes=OPEN),
    "across": case(top(ties("t", "n", 2), 3, axis=0, largest=0), sizes=OPEN),
    "logits": top(normal(2, 150_000), 50),
    "whole-long-axis": top(ties(2, 17_001), 17_001),
    "more-than-a-block": top(ties(5000), 1500, largest=0),
    "long-keys": top(uniform(-(2**62), 2**62, 3000, dtype=np.int64), 1100),
    "many-short": top(normal(30_000, 3), 2),
    "one-element": top(normal(3, 1), 1),
    "none": top(normal(3, 4), 0),
    "k-at-run-time": top(normal(3, 40), np.int64([6])),
    "k-from-a-shape": case(
        node("TopK", X := ties("n", "t"), node("Shape", X, start=1), outputs=2), sizes=OPEN
    ),
    "k-as-attribute": case(node("TopK", normal(3, 9), k=4, outputs=2), opset=9),
}


@configurations("fp32", "fp16", "no-64-bits", "small-limits")
@table(KERNELS)
def test_kernels(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_top_k(row):
    row.check()


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
def test_nan_is_greatest_and_zeros_tie(dtype, largest):
    result = top(SPECIAL.astype(dtype), len(SPECIAL), largest=largest)
    check(result, opset=24, oracle=stable(largest))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_to_their_limits(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([1, high, low, 0, high - 1, low, high, high // 2 + 1, low + 1], dtype)
    for largest in (0, 1):
        check(top(x, len(x), largest=largest), oracle=stable(largest))


@pytest.mark.parametrize("k", [-1, 5])
def test_k_must_fit(k):
    check_refused(top(normal(3, 4), np.int64([k])), f"k is {k}")
