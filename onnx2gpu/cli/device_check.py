"""`onnx2gpu devices --check`: a small model for each family of kernels, against NumPy."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnx2gpu.cli.verify import TOLERANCES, difference
from onnx2gpu.model import Precision
from onnx2gpu.session import Session
from onnx2gpu_runtime.errors import Error


class Case(NamedTuple):
    nodes: str
    """In ONNX's text syntax, from the input `x` to the output `y`."""
    shape: tuple[int, ...]
    weights: tuple[tuple[int, ...], ...] = ()
    """The shapes of `w0`, `w1` and so on."""


CASES = {
    "elementwise": Case("a = Tanh(x) b = Sigmoid(x) c = Sin(x) y = Sum(a, b, c)", (37, 53)),
    "product": Case("y = MatMul(x, w0)", (150, 264), ((264, 200),)),
    "long product": Case("y = MatMul(x, w0)", (9, 4096), ((4096, 24),)),
    "product with one row": Case("y = MatMul(x, w0)", (1, 512), ((512, 300),)),
    "convolution": Case("y = Conv<pads = [1, 1, 1, 1]>(x, w0)", (1, 32, 14, 14), ((48, 32, 3, 3),)),
    "depthwise convolution": Case(
        "a = Conv(x, w0) b = Relu(a) y = Conv<group = 32, pads = [1, 1, 1, 1]>(b, w1)",
        (1, 16, 28, 28),
        ((32, 16, 1, 1), (32, 1, 3, 3)),
    ),
    "pooling": Case("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)", (1, 8, 15, 15)),
    "softmax": Case("y = Softmax(x)", (33, 700)),
    "long sum": Case("y = ReduceSumSquare(x)", (300_000,)),
    "attention": Case(
        "k = Transpose<perm = [0, 2, 1]>(x) q = MatMul(x, w0) s = MatMul(q, k) p = Softmax(s)"
        " y = MatMul(p, x)",
        (2, 96, 32),
        ((32, 32),),
    ),
    "running sum": Case("axis = Constant<value_int = 1>() y = CumSum(x, axis)", (5, 1000)),
    "top-k": Case("k = Constant<value_ints = [20]>() y, i = TopK(x, k)", (3, 3000)),
    "scatter": Case(
        "i = ArgMax<axis = 1>(x) v = ReduceMean<axes = [1]>(x)"
        ' y = ScatterElements<reduction = "add">(x, i, v)',
        (400, 5),
    ),
    "recurrent cell": Case(
        "y = LSTM<hidden_size = 16>(x, w0, w1)", (7, 2, 8), ((1, 64, 8), (1, 64, 16))
    ),
}


def check_kernels(device: int, show_state: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """A row for each case and precision."""
    for name, case in CASES.items():
        show_state(f"Checking device {device}: {name}")
        model, feed = _model(case)
        expected = ReferenceEvaluator(model).run(None, feed)
        for precision in TOLERANCES:
            outcome = _outcome(model, feed, expected, device, precision)
            yield {"kernel": name, "precision": precision, **outcome}


def _outcome(
    model: onnx.ModelProto, feed: dict[str, Any], expected: Any, device: int, precision: Precision
) -> dict[str, Any]:
    try:
        with Session(model, device, precision) as session:
            error = difference(session.run(None, feed), expected)
    except Error as failure:
        return {"passed": False, "result": str(failure)}
    result = "mismatch" if math.isinf(error) else f"{error:.1e}"
    return {"passed": error <= TOLERANCES[precision], "result": result}


def _model(case: Case) -> tuple[onnx.ModelProto, dict[str, Any]]:
    header = '<ir_version: 10, opset_import: ["" : 17]>'
    signature = f"check (float{list(case.shape)} x) => (float[] y)"
    model = onnx.parser.parse_model(f"{header} {signature} {{ {case.nodes} }}")
    generator = np.random.default_rng(0)
    for number, shape in enumerate(case.weights):
        weight = generator.standard_normal(shape, np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
    return model, {"x": generator.standard_normal(case.shape, np.float32)}
