"""What the use of a value says about its precision: which nodes and constants keep float32."""

import numpy as np
import pytest

from models import zoo_graphs
from onnx2gpu.conversion import load_model
from onnx2gpu.importer import operator_kinds as kinds
from onnx2gpu.importer.halving import with_halved_weights
from onnx2gpu.importer.registry import OPERATORS
from onnx2gpu.importer.uses import Uses
from tests.text_models import floats, parse

ONES = np.ones(16, np.float32)
UNEVEN = np.float32([1e-7, 1] * 8)
CONSTANTS = {
    "w": floats(16, 16),
    "v": floats(16, 16, seed=1),
    "partly_tiny": floats(16, 16) * UNEVEN,
    "huge": floats(16, 16) * 1e4,
    "offset": floats(16, 16) + 100,
    "ones": ONES,
    "uneven": UNEVEN,
    "back": 1 / UNEVEN,
    "last": np.int64([-1]),
    "large": np.float32(1e6),
    "scale": np.float32(0.1),
}


def model_of(nodes):
    """Each node is named after its output."""
    ports = "(float[8, 16] x, float[16] given, int64[8] ids) => (float[?, ?] y)"
    return load_model(parse(f"main {ports} {{ {nodes} }}", **CONSTANTS))


def wide_products(model):
    uses = Uses(model)
    products = {node.name for node in uses.flow.nodes if node.operator in kinds.WEIGHTS}
    return " ".join(sorted(products & uses.wide_nodes(half=True)))


def halved(model):
    constants = with_halved_weights(model).initializers
    return " ".join(sorted(name for name, x in constants.items() if x.data.dtype != x.dtype))


LAYERS = "a = MatMul(x, w) h = Relu(a) b = MatMul(h, v)"
SPELLED_OUT = "q = Mul(a, a) m = ReduceMean(q, last) e = Add(m, scale) r = Sqrt(e) n = Div(a, r)"


@pytest.mark.parametrize(
    ("nodes", "wide"),
    [
        (f"{LAYERS} y = Tanh(b)", ""),
        (f"{LAYERS} y = Sin(b)", "a b"),
        (f"{LAYERS} y = Floor(b)", "a b"),
        (f"{LAYERS} i = Cast<to = 7>(b) y = Gather(given, i)", "a b"),
        (f"{LAYERS} i = CastLike(b, ids) y = Gather(given, i)", "a b"),
        (f"{LAYERS} i = QuantizeLinear(b, scale) y = DequantizeLinear(i, scale)", "a b"),
        (f"{LAYERS} i = ArgMax(b) y = Cast<to = 1>(i) z = Cast<to = 6>(i)", ""),
        (f"{LAYERS} s = Shape(b) i = Cast<to = 6>(s) y = Identity(b)", ""),
        (f"{LAYERS} y = Log(b)", "a b"),
        (f"{LAYERS} p = Softmax(b) y = Log(p)", ""),
        (f"{LAYERS} y = Div(x, b)", "b"),
        (f"{LAYERS} y = Mul(back, b)", "a b"),
        (f"{LAYERS} y = Mul(b, large)", "b"),
        (f"{LAYERS} y = Div(b, uneven)", "a b"),
        (f"{LAYERS} y = Mul(b, scale)", ""),
        (f"{LAYERS} y = BatchNormalization(b, ones, ones, ones, uneven)", ""),
        (f"{LAYERS} y = BatchNormalization<epsilon = 0.0>(b, ones, ones, ones, uneven)", "a b"),
        ("a = MatMul(x, w) n = LayerNormalization(a, ones) b = MatMul(n, v) y = Sin(b)", "b"),
        (f"a = MatMul(x, w) {SPELLED_OUT} b = MatMul(n, v) y = Sin(b)", "b"),
        (f"a = MatMul(x, w) {SPELLED_OUT} y = MatMul(n, v)", ""),
        (f"n = LayerNormalization(x, ones) {LAYERS.replace('(x', '(n')} y = Sin(b)", "b"),
        ("a = MatMul(x, w) b = MatMul(a, partly_tiny) y = Relu(b)", "b"),
        ("a = MatMul(x, partly_tiny) h = Relu(a) y = MatMul(h, v)", "a y"),
        ("a = MatMul(x, w) b = MatMul(a, partly_tiny) h = Relu(b) y = MatMul(h, v)", ""),
        (f"{LAYERS} m = ReduceMax(b, last) y = Div(b, m)", "b"),
        ("a = MatMul(x, w) b = MatMul(a, partly_tiny) h = Mul(b, given) y = MatMul(h, v)", "b y"),
        (
            """y = Loop(last, "", x) <body = step (int64 i, bool go, float[8, 16] old)
                    => (bool again, float[8, 16] new) {
                again = Identity(go) wave = Sin(old) new = MatMul(wave, w)
            }>""",
            "new",
        ),
    ],
)
def test_products_that_need_float32(nodes, wide):
    assert wide_products(model_of(nodes)) == wide


@pytest.mark.parametrize("name", zoo_graphs.NAMES)
def test_ordinary_networks_need_no_float32(name):
    assert not wide_products(load_model(zoo_graphs.load(name, seed=None)))


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        (f"{LAYERS} y = Add(b, ones)", "v w"),
        (f"{LAYERS} y = Sin(b)", ""),
        ("t = Transpose(w) y = MatMul(x, t)", "w"),
        ("a = MatMul(x, w) y = MatMul(a, huge)", ""),
        ("a = MatMul(x, w) b = MatMul(a, partly_tiny) y = MatMul(b, v)", "partly_tiny v w"),
        ("a = MatMul(x, huge) b = MatMul(a, partly_tiny) y = MatMul(b, v)", "v"),
        ("y = MatMul(x, offset)", ""),
        ("a = MatMul(x, w) b = Div(scale, w) y = MatMul(a, b)", ""),
        ("rows = Gather(w, ids) y = MatMul(rows, v)", "v w"),
        ("rows = Gather(w, ids) y = LayerNormalization(rows, ones)", "w"),
        ("rows = Gather(offset, ids) y = LayerNormalization(rows, ones)", ""),
        ("rows = Gather(partly_tiny, ids) y = LayerNormalization(rows, ones)", ""),
        ("rows = Gather(w, ids) y = Add(rows, x)", ""),
        ("rows = Gather(w, ids) wave = Sin(rows) y = MatMul(wave, v)", "v"),
        ("rows = Gather(w, ids) c = Less(x, rows) z = Where(c, x, given) y = MatMul(z, v)", "v"),
        ("i = Cast<to = 7>(w) y = Gather(given, i)", ""),
        ("i = Cast<to = 7>(w) rows = Gather(i, ids) z = Gather(given, rows) y = MatMul(z, v)", "v"),
    ],
)
def test_constants_that_are_halved(nodes, names):
    assert halved(model_of(nodes)) == names


def test_every_listed_operator_exists():
    tables = [x for name, x in vars(kinds).items() if name.isupper()]
    assert tables
    assert not set().union(*tables) - OPERATORS.keys()
