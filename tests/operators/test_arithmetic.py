import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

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

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3e38])


def each(names, *operands, **options):
    """One model that applies several operators to the same operands."""
    return case(*(node(name, *operands) for name in names.split()), **options)


def chain():
    a, b = normal("n", 5, 1, 7), normal(3, 1)
    return node("Div", node("Mul", node("Sub", node("Add", a, b), 0.5), a), uniform(1, 2, 5, 3, 7))


BROADCASTS = {
    "both-sides": each("Add Sub Mul Div", normal(2, 1, 5), uniform(1, 2, 3, 1)),
    "scalars": each("Add Div Max", normal(), normal()),
    "empty": each("Add Min", normal(2, 0, 3), normal(3)),
    "rank-7": each("Sub", normal(2, 1, 2, 1, 3, 1, 2), normal(3, 1, 2, 1, 2, 2)),
    "one-input": each("Sum Mean Min Max", normal(5)),
    "three-inputs": each("Sum Min Max", normal(2, 3, 4), normal(4), normal(3, 1)),
    "many-inputs": each("Sum Mean Max", *(normal(3, 4) for _ in range(12))),
    "chain": case(chain(), sizes=[{"n": 1}, {"n": 4}, {"n": 3}]),
    "open-axis-of-length-1": each(
        "Add", normal("a", 4), normal("b", 4), sizes=[{"a": 3, "b": 3}, {"a": 1, "b": 5}]
    ),
    "where": node("Where", booleans(3, 1), normal(2, 1, 4), normal(4)),
}

ROWS = {
    "any-argument": each("Abs Neg Sign Floor Ceil Round Exp Sigmoid Erf", normal(99, scale=3)),
    "trigonometry": each("Sin Cos Tan Atan", uniform(-1.5, 1.5, 99)),
    "hyperbolic": each("Sinh Cosh Tanh Asinh", normal(99, scale=3)),
    "inside-one": each("Asin Acos Atanh", uniform(-0.99, 0.99, 99)),
    "above-one": each("Sqrt Log Acosh Reciprocal", uniform(1, 50, 99)),
    "near-zero": each("Expm1 Log1p", normal(99, scale=1e-6), opset=29, oracle=reference),
    "special-values": each("Abs Neg Floor Ceil Round Exp Log Sqrt Tanh IsNaN IsInf", SPECIAL),
    "special-pairs": each(
        "Min Max Equal Less LessOrEqual Greater GreaterOrEqual", SPECIAL, SPECIAL[:, None]
    ),
    "one-infinity": case(
        node("IsInf", SPECIAL, detect_negative=0), node("IsInf", SPECIAL, detect_positive=0)
    ),
    "logic": each("And Or Xor Equal", booleans(3, 8), booleans(8)),
    "not": node("Not", booleans(13)),
    "fmod": node("Mod", normal(50, scale=9), normal(50), fmod=1),
    "constant-powers": case(
        *(node("Pow", uniform(0.1, 9, 9), e) for e in (1.0, 2.0, 3.0, 4.0, 0.5, -0.5, -1.0, 1.7))
    ),
    "power-that-adds-axes": node("Pow", normal(3), [[2.0]]),
    "negative-base": node("Pow", uniform(-3, 0, 20), uniform(-4, 5, 20, dtype=np.int64)),
    "integer-power": node(
        "Pow", uniform(-9, 9, 20, dtype=np.int64), uniform(0, 15, 20, dtype=np.int32)
    ),
    "integer-root": node("Pow", np.int32([9, 2, 1000, 64, 7]), np.float32([0.5, 5, 2, 0.5, 1.5])),
    "clip": case(
        node("Clip", SPECIAL, -1.0, 2.0),
        node("Clip", normal(9), None, normal()),
        node("Clip", normal(9), 1.0, -1.0),
        node("Clip", normal(9)),
    ),
    "clip-attributes": case(node("Clip", normal(20), min=-0.5, max=0.25), opset=7),
    "casts": case(
        *(
            node("Cast", uniform(0, 100, 21), to=getattr(TensorProto, name))
            for name in ("BOOL", "INT8", "UINT16", "INT32", "INT64", "FLOAT16", "DOUBLE")
        )
    ),
    "cast-wraps": node("Cast", np.int64([200, -200, 2**40 + 3]), to=TensorProto.INT8),
    "cast-rounds": node(
        "Cast", node("Cast", np.float32([2049, 1e-9, 7e4]), to=TensorProto.FLOAT16), to=1
    ),
    "cast-like": node("CastLike", booleans(5), normal(2)),
    "bit-cast": case(node("BitCast", normal(7), to=TensorProto.INT32), opset=26, oracle=reference),
    "float16": each("Add Mul Pow", *(uniform(0.5, 3, 30, dtype=np.float16) for _ in range(2))),
    "bfloat16": each(
        "Add Mul Max", *(normal(30, dtype=ml_dtypes.bfloat16) for _ in range(2)), oracle=reference
    ),
    "float64": each(
        "Add Div", *(normal(30, dtype=np.float64) for _ in range(2)), tolerance=(1e-14, 0)
    ),
    "dropout": node("Dropout", normal(7), 0.3, outputs=2),
    "old-dropout": case(node("Dropout", normal(7), ratio=0.3), opset=7),
    "identity": node("Identity", normal(2, 3)),
}


@configurations("fp32", "fp16", "small-limits")
@table(BROADCASTS)
def test_broadcasting(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_arithmetic(row):
    row.check()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_over_their_whole_range(dtype):
    limits = np.iinfo(dtype)
    a, b = (uniform(limits.min, limits.max, 40, dtype=dtype) for _ in range(2))
    names = "Add Sub Mul Min Max Less BitwiseAnd BitwiseOr BitwiseXor"
    check(*each(names, a, b).results, node("BitwiseNot", a), oracle=reference)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_and_remainders_have_the_right_signs(dtype):
    a, b = uniform(-100, 100, 30, 1, dtype=dtype), np.array([-7, -2, -1, 1, 3, 8], dtype)
    check(node("Div", a, b), node("Mod", a, b), node("Mod", a, b, fmod=1))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64])
def test_shifts_may_pass_the_width(dtype):
    limits = np.iinfo(dtype)
    x, amounts = uniform(limits.min, limits.max, 9, 1, dtype=dtype), np.arange(70, dtype=dtype)
    shifts = (node("BitShift", x, amounts, direction=way) for way in ("LEFT", "RIGHT"))
    check(*shifts, opset=28, oracle=formula(lambda x, n: (x << n, x >> n)))


@pytest.mark.parametrize("name", ["Exp", "Expm1", "Log", "Log1p", "Tanh"])
def test_float64_keeps_its_digits(name):
    magnitudes = np.concatenate([np.logspace(-300, 300, 61), np.geomspace(0.01, 700, 200)])
    x = np.concatenate([magnitudes, -magnitudes, SPECIAL])
    check(node(name, x), opset=29, oracle=formula(getattr(np, name.lower())), tolerance=(1e-14, 0))


def test_operands_that_do_not_fit_are_refused():
    check_refused(node("Add", normal(2, 3), normal(4)), "cannot be broadcast")
    check_refused(node("Dropout", normal(3), 0.5, np.True_), "training mode")
