import numpy as np
import pytest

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
from tests.text_models import segments

OPEN = [{"n": 2, "t": 9}, {"n": 3, "t": 700}, {"n": 1, "t": 1}, {"n": 2, "t": 0}]
WAYS = [{"exclusive": e, "reverse": r} for e in (0, 1) for r in (0, 1)]


def counts(*shape, dtype=np.int32):
    return uniform(-9, 9, *shape, dtype=dtype)


def sums(x, axis):
    return [node("CumSum", x, axis, **way) for way in WAYS]


KERNELS = {
    "rows": case(node("CumSum", uniform(0, 1, "n", 5, "t"), np.int32(-1)), sizes=OPEN),
    "columns": node("CumSum", uniform(0, 1, 3, 301, 37), np.int32(1), reverse=1),
    "chunks": node("CumSum", counts(20_001), np.int32(0)),
}

ROWS = {
    "every-way": case(*sums(counts("n", "t"), 1), sizes=OPEN),
    "every-way-across": case(*sums(counts("t", "n"), 0), sizes=OPEN),
    "long": case(*sums(counts("t"), 0), sizes=[{"t": 8193}, {"t": 100_001}, {"t": 4 * 4096}]),
    "long-in-the-middle": node("CumSum", counts(2, 9000, 3), 1),
    "chunks-of-chunks": node(
        "Cast", node("CumSum", node("Expand", counts(1), [17_000_000]), 0), to=3
    ),
    "many-short": node("CumSum", counts(40_000, 3), 1),
    "transposed": node("Neg", node("CumSum", node("Transpose", counts(7, 13)), 0)),
    "int64": node("CumSum", uniform(-(2**55), 2**55, 3, 99, dtype=np.int64), -1),
    "float64": node("CumSum", normal(3, 99, dtype=np.float64), -1),
    "float16": case(
        node("CumSum", np.ones(5000, np.float16), 0),
        oracle=formula(lambda x: np.cumsum(x, dtype=np.float32).astype(np.float16)),
    ),
    "not-finite": node("CumSum", np.float32([1, 2, np.inf, 3, 4, -np.inf, 5, 6, 7]), 0),
    "of-a-shape": case(
        node("ConstantOfShape", node("CumSum", node("Shape", normal("n", "t")), 0)), sizes=OPEN
    ),
    "products": case(
        *(node("CumProd", uniform(0.9, 1.1, 3, 70), 1, **way) for way in WAYS),
        opset=26,
        oracle=reference,
    ),
    "log-sum-exp": case(
        node("LogCumSumExp", normal(2, 9000, scale=100), axis=1),
        opset=29,
        oracle=formula(lambda x: np.logaddexp.accumulate(np.float64(x), 1).astype(x.dtype)),
    ),
    "log-sum-exp-not-finite": case(
        node("LogCumSumExp", np.float32([-np.inf, -np.inf, 1, np.inf, np.inf, 2, np.nan, np.inf])),
        opset=29,
        oracle=formula(np.logaddexp.accumulate),
    ),
    "nonzero": case(node("NonZero", booleans("n", 3, "t")), sizes=OPEN),
    "nonzero-long": node("NonZero", counts(300, 101)),
    "nonzero-floats": node("NonZero", np.float32([0, -0.0, np.nan, 0.25, -np.inf])),
    "nonzero-none": node("NonZero", np.zeros((2, 3), np.float32)),
    "nonzero-scalar": case(node("NonZero", np.float32(2)), oracle=reference),
    "nonzero-constant": node("Add", node("NonZero", [0, 3, 0, 1]), counts(2, dtype=np.int64)),
    "nonzero-then-gather": case(
        node(
            "GatherND", X := normal("n", "t"), node("Transpose", node("NonZero", node("Relu", X)))
        ),
        sizes=OPEN[:3],
    ),
    "compress": case(node("Compress", normal("n", "t", 2), booleans("t"), axis=-2), sizes=OPEN),
    "compress-flat": node("Compress", normal(4, 5), booleans(13)),
    "compress-none": node("Compress", normal(3, 2), np.zeros(3, np.bool_), axis=0),
}


@configurations()
@table(KERNELS)
def test_kernels(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_scans(row):
    row.check()


def test_one_plan_serves_other_counts():
    session = check(node("NonZero", booleans(1000)))
    planned = segments(session).planned
    for count in (400, 401, 700):
        mask = np.arange(1000) >= 1000 - count
        (found,) = session.run(None, {session.get_inputs()[0].name: mask})
        np.testing.assert_array_equal(found, np.nonzero(mask))
    assert segments(session).planned == planned


def test_a_repeated_node_is_measured_once():
    mask = booleans(100)
    session = check(*(node("NonZero", mask) for _ in range(3)))
    assert segments(session).planned == 2


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (node("CumSum", normal(3), 1), "axis 1 is out of range"),
        (node("Compress", normal(2), np.bool_([0, 0, 1]), axis=0), "index 2 is out of range"),
        (node("Compress", normal(4), booleans(2, 2)), "one axis"),
    ],
)
def test_refusals(result, message):
    check_refused(result, message)
