import numpy as np
from onnx import TensorProto

from tests.oracle import case, check_refused, node, normal, reference, table, uniform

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
