"""A small model with weights, a product, a reduction and an open length, and exact results."""

import numpy as np
from onnx import numpy_helper, parser

import onnx2gpu

WIDTH = 32
LENT_ROWS = 1100
"""With so many, the first output is large enough to be lent."""
WEIGHTS = np.float32(np.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH) % 7 - 3)
MODEL = parser.parse_model(f"""
    <ir_version: 10, opset_import: ["": 21]>
    layer (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y, float top) {{
        product = MatMul(x, w)
        y = Relu(product)
        top = ReduceMax<keepdims = 0>(y)
    }}""")
MODEL.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))


def open_layer():
    return onnx2gpu.Session(MODEL)


def feed(rows=3, seed=0):
    return {"x": np.float32((np.arange(rows * WIDTH).reshape(rows, WIDTH) + seed) % 11 - 5)}


def expected(rows=3, seed=0):
    return np.maximum(feed(rows, seed)["x"] @ WEIGHTS, 0)


def check_call(session, rows=3, seed=0):
    y, top = session.run(None, feed(rows, seed))
    want = expected(rows, seed)
    assert np.array_equal(y, want) and top == want.max()
    return y
