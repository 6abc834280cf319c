import numpy as np
import pytest
from onnx import TensorProto

from tests.oracle import case, check, check_refused, const, node, normal, reference, table, uniform

OPEN = [{"n": 2, "t": 5}, {"n": 3, "t": 70}, {"n": 1, "t": 1}]
X = normal("n", "t", 6)
LENGTH = node("Gather", node("Shape", X), 1)

ROWS = {
    "shape-and-size": case(
        node("Shape", X), node("Shape", X, start=-2, end=9), node("Size", X), sizes=OPEN
    ),
    "reshape": case(node("Reshape", X, [0, -1, 3]), node("Reshape", X, [-1]), sizes=OPEN),
    "reshape-at-run-time": node("Reshape", normal(2, 3, 4), np.int64([4, 0, -1])),
    "reshape-allowzero": node("Reshape", normal(0, 3), [3, 0], allowzero=1),
    "reshape-by-arithmetic": case(
        node(
            "Reshape",
            X,
            node("Concat", [-1], node("Unsqueeze", node("Mul", LENGTH, 2), [0]), axis=0),
        ),
        sizes=OPEN,
    ),
    "flatten": case(*(node("Flatten", X, axis=axis) for axis in (0, 1, -1, 3)), sizes=OPEN),
    "squeeze": case(node("Squeeze", normal(1, 3, 1)), node("Squeeze", normal(1, 3, 1), [-1])),
    "unsqueeze": node("Unsqueeze", normal(2, 3), np.int64([3, 0])),
    "axes-as-attributes": case(
        node("Squeeze", node("Unsqueeze", normal(2, 3), axes=[0, 2]), axes=[2]), opset=11
    ),
    "expand": case(node("Expand", normal(1, 6), node("Shape", X)), sizes=OPEN),
    "expand-keeps-longer-axes": node("Expand", normal(3, 1), np.int64([2, 1, 4])),
    "constant-of-shape": case(
        node("ConstantOfShape", node("Shape", X)),
        node("ConstantOfShape", node("Shape", X), value=np.int64([2**40])),
        sizes=OPEN,
    ),
    "range": case(node("Range", 0, LENGTH, 1), node("Range", LENGTH, 2, -3), sizes=OPEN),
    "range-from-a-length": case(node("Range", LENGTH, node("Add", LENGTH, 60), 1), sizes=OPEN),
    "float-range": case(
        node("Range", 0.5, node("Cast", LENGTH, to=TensorProto.FLOAT), 0.25), sizes=OPEN
    ),
    "range-at-run-time": node("Range", np.int32(10), np.int32(-200), np.int32(-3)),
    "eye-like": case(
        node("EyeLike", normal(4, 5), k=1),
        node("EyeLike", normal(70, 3), k=-2, dtype=TensorProto.INT64),
    ),
    "trilu": case(node("Trilu", X), node("Trilu", X, np.int64(-1), upper=0), sizes=OPEN),
    "one-hot": case(
        node("OneHot", uniform(-7, 7, 3, 4, dtype=np.int64), 5, np.float32([-1, 3]), axis=1),
        node("OneHot", np.float32([0, 2, 1]), np.float32(70), [0.0, 1.0]),
    ),
    "half-range": case(
        node("Range", np.float16(1), np.float16(9), np.float16(0.5)), opset=27, oracle=reference
    ),
}


@table(ROWS)
def test_shapes(row):
    row.check()


def test_impossible_shapes_are_refused():
    check_refused(node("Reshape", normal(2, 3), [4, -1]), "cannot reshape")
    check_refused(node("Squeeze", normal(2, 3), [0]), "length 1")
    check_refused(node("Range", np.float32(0), 5.0, 0.0), "delta is zero")


def wrapping_arithmetic(x, dtype, big):
    """Chains of operators on the length of `x` that leave the range of `dtype` as it grows."""
    length, seven = node("Cast", node("Shape", x), to=dtype), const(big.dtype.type([7]))
    scaled = node("Mul", length, const(big))
    quotient = node("Div", scaled, seven)
    yield from (scaled, quotient, node("Neg", scaled), node("Mod", scaled, seven))
    yield node("Less", scaled, seven)
    yield node("Cast", scaled, to=TensorProto.INT32)
    yield node("Sub", scaled, node("Mul", quotient, seven))
    yield node("Sub", node("Neg", scaled), const(big))
    yield node("Add", length, const(big.dtype.type([np.iinfo(big.dtype).max - 2])))


@pytest.mark.parametrize(
    ("dtype", "big"),
    [
        (TensorProto.INT32, np.int32([10**9])),
        (TensorProto.INT64, np.int64([3 * 10**9])),
        (TensorProto.INT64, np.int64([4 * 10**18])),
    ],
)
def test_arithmetic_on_sizes_wraps_around(dtype, big):
    x = uniform(0, 9, "n", dtype=big.dtype.type)
    on_host = list(wrapping_arithmetic(x, dtype, big))
    on_device = [node("Add", x, node("Cast", result, to=dtype)) for result in on_host]
    check(*on_host, *on_device, sizes=[{"n": 2}, {"n": 3}, {"n": 1}])


def test_a_product_of_sizes_wraps_around():
    shape = node("Cast", node("Shape", normal("n", 1)), to=TensorProto.INT32)
    terms = node("Add", shape, const(np.int32([0, 2**30 - 2])))
    check(
        node("ReduceProd", terms),
        node("ReduceSum", terms),
        sizes=[{"n": 2}, {"n": 3}],
        oracle=reference,
    )
