import math
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

from onnx2gpu.planner.costs.reduce import ReduceTile
from tests.oracle import (
    booleans,
    case,
    check,
    check_refused,
    configurations,
    formula,
    node,
    normal,
    reference,
    table,
    uniform,
)
from tests.planning import pick_tiles

KINDS = ["Sum", "SumSquare", "Mean", "Prod", "Min", "Max", "L1", "L2", "LogSum", "LogSumExp"]
OPEN = [{"n": 2, "t": 9}, {"n": 3, "t": 700}, {"n": 1, "t": 1}]
X = normal("n", 5, "t")
TIES = uniform(0, 3, 4, 40, 3, dtype=np.int32)


def reductions(kinds, *operands, **attributes):
    return [node(f"Reduce{kind}", *operands, **attributes) for kind in kinds]


KERNELS = {
    "rows": case(*reductions(["Mean", "Max"], X, [-1]), sizes=OPEN),
    "columns": node("ReduceSum", uniform(0, 1, 300, 37), [0], keepdims=0),
    "one-long-axis": node("ReduceSum", uniform(0, 1, 300_000)),
    "softmax": case(node("Softmax", X), node("LogSoftmax", X, axis=1), sizes=OPEN),
}

ROWS = {
    "all-kinds": case(*reductions(KINDS, uniform(0.5, 1.5, 3, 4, 5), [0, -1], keepdims=0)),
    "axes-as-attribute": case(*reductions(KINDS, uniform(0.5, 2, 3, 4), axes=[1]), opset=11),
    "axes-at-run-time": node("ReduceMean", normal(3, 4, 5), np.int64([2, 0])),
    "no-axes": case(*reductions(["Sum", "Max"], normal(3, 4), [], keepdims=0)),
    "noop": case(
        *reductions(KINDS, uniform(0.5, 2, 3, 4), [], noop_with_empty_axes=1), oracle=reference
    ),
    "scalar": node("ReduceSumSquare", normal()),
    "empty-set": case(*reductions(sorted(set(KINDS) - {"Mean"}), normal(2, 0, 3), [1])),
    "empty-result": node("ReduceSum", normal(0, 3), [1]),
    "int32": case(*reductions(KINDS[:8], uniform(-9, 9, 3, 7, dtype=np.int32), [1])),
    "int64": case(
        *reductions(["Sum", "Min", "Max"], uniform(-(2**55), 2**55, 3, 99, dtype=np.int64), [1]),
        oracle=reference,
    ),
    "uint8": case(*reductions(["Min", "Max"], uniform(0, 256, 9, 7, dtype=np.uint8), [0])),
    "bool": case(*reductions(["Min", "Max"], booleans(20, 2), [1])),
    "float16-past-its-range": case(
        *reductions(["Mean", "L2"], uniform(200, 300, 2, 999, dtype=np.float16), [1])
    ),
    "log-sum-exp-extremes": case(
        node("ReduceLogSumExp", np.float32([[1e4, 1e4], [-np.inf, -np.inf], [np.inf, 0]]), [1]),
        oracle=formula(lambda x: np.logaddexp.reduce(x, 1, keepdims=True)),
    ),
    "arg-extremes": case(
        node("ArgMax", X, axis=-1), node("ArgMin", X, axis=1, keepdims=0), sizes=OPEN
    ),
    "arg-ties": case(
        node("ArgMax", TIES, axis=1), node("ArgMin", TIES, axis=1, select_last_index=1)
    ),
    "hardmax": node("Hardmax", node("Cast", TIES, to=1), axis=1),
    "flattened-softmax": case(
        *(node(name, normal(2, 3, 4)) for name in ("Softmax", "LogSoftmax", "Hardmax")), opset=11
    ),
    "softmax-of-huge-values": node("Softmax", np.float32([[1e4, 1e4 + 1], [-3e38, 0]])),
    "global-pools": case(
        *(node(f"Global{kind}Pool", X) for kind in ("Average", "Max", "Lp")),
        node("GlobalLpPool", normal(1, 3, 4, 5), p=3),
        opset=21,
        sizes=OPEN,
    ),
}


@configurations("fp32", "fp16", "no-subgroups", "small-limits")
@table(KERNELS)
def test_reduction_kernels(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_reduction(row):
    row.check()


def each_row(function):
    """An oracle in Python's unbounded integers, which saturates at the end."""

    def oracle(x):
        return np.array(
            [[min(function(row), np.iinfo(x.dtype).max)] for row in x.tolist()], x.dtype
        )

    return formula(oracle)


def extreme_rows(dtype, length):
    """Rows of every magnitude, and those where the plain formulas go wrong."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = np.random.default_rng(0).integers(low, high, (8 * dtype().itemsize, length), dtype)
    rows = rows >> np.arange(len(rows), dtype=dtype)[:, None]
    special = [[high], [low], [high // 2 + 1], [0], [2**24 + 1, *[0] * length], [low, high, 0]]
    return np.concatenate([rows, [np.resize(dtype(row), length) for row in special]])


INTEGERS = pytest.mark.parametrize(
    ("dtype", "length"), [(np.int32, 3), (np.uint32, 70), (np.int32, 50_000), (np.int64, 3)]
)


@INTEGERS
def test_the_mean_of_integers_is_exact(dtype, length):
    mean = each_row(lambda row: int(Fraction(sum(row), len(row))))
    check(node("ReduceMean", extreme_rows(dtype, length), [1]), oracle=mean)


@INTEGERS
def test_the_norm_of_integers_is_exact(dtype, length):
    rows = extreme_rows(dtype, length)
    sizes = np.linalg.norm(np.float64(rows), axis=1)
    rows = rows[(sizes < 2**55) | (sizes > 2**63)]  # between these, it has a float64's digits
    norm = each_row(lambda row: math.isqrt(sum(x * x for x in row)))
    check(node("ReduceL2", rows, [1]), oracle=norm)


@configurations("fp16", "no-64-bits")
def test_int32_reductions_agree_with_onnx_runtime(precision):
    rows = extreme_rows(np.int32, 3)
    check(*reductions(["Mean", "L2"], rows, [1]), precision=precision)


def test_log_sum_exp_of_integers():
    rows = np.int32([[2**24 + 1, 0, -(2**31)], [2**30 + 1] * 3, [-5, -5, -5], [-5, -99, -99]])
    check(node("ReduceLogSumExp", rows, [1]), opset=18)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_set_of_axes(count):
    x = normal(3, 4, 2, 9)
    check(*(node("ReduceSum", x, list(axes)) for axes in combinations(range(4), count)))


def test_bad_axes_are_refused():
    check_refused(node("ReduceSum", normal(2, 3), [2]), "axis 2 is out of range")
    check_refused(node("ArgMax", normal(0, 3)), "is empty")


@pytest.mark.parametrize(("workers", "splits"), [(4, 2), (16, 4), (32, 16), (2, 16)])
def test_workgroups_share_a_row(workers, splits, monkeypatch):
    pick_tiles(monkeypatch, lambda *_: ReduceTile(64 // workers, workers, splits))
    check(node("ReduceMean", normal(3, 3000, 48), [1]))
