"""A run that fails says whether the model or an input is at fault, and names the input."""

import numpy as np
import pytest

from onnx2gpu import InputError, ModelError, Session
from tests.text_models import floats, integer, parse

EMBEDDINGS = parse(
    """main (int64[batch, length] ids, int64[batch, length] kinds, float[batch, 1, 4] shift)
        => (float[?, ?, 4] y) {
        length = Shape <start = 1> (ids)
        used = Slice (positions, zero, length)
        words = Gather (vocabulary, ids)
        segments = Gather (pair, kinds)
        both = Add (words, segments)
        placed = Add (both, used)
        y = Add (placed, shift)
    }""",
    positions=floats(8, 4),
    vocabulary=floats(100, 4),
    pair=floats(2, 4),
    zero=integer([0]),
)


def tokens(length, **changes):
    ids = np.ones((1, length), np.int64)
    return {"ids": ids, "kinds": ids, "shift": floats(1, 1, 4)} | changes


def test_too_many_tokens():
    session = Session(EMBEDDINGS)
    session.run(None, tokens(8))
    with pytest.raises(InputError, match=r"'ids' of shape \(1, 9\).*node 'placed'") as caught:
        session.run(None, tokens(9))
    assert "shift" not in str(caught.value)


@pytest.mark.parametrize(("name", "index"), [("ids", 100), ("ids", -101), ("kinds", 2)])
def test_an_index_out_of_range(name, index):
    with pytest.raises(InputError, match=f"^input '{name}': index {index} is out of range"):
        Session(EMBEDDINGS).run(None, tokens(2, **{name: integer([[0, index]])}))


@pytest.mark.parametrize(
    ("nodes", "shape", "error"),
    [
        ("y = Conv (x, w)", (1, 2, 1), InputError),
        ("y = ArgMax <axis = 2> (x)", (1, 2, 0), InputError),
        ("t = Transpose <perm = [0, 2, 1]> (w) y = Add (x, t)", (1, 2, 1), ModelError),
        ("y = Transpose <perm = [1, 0]> (x)", (1, 2, 5), ModelError),
        (
            """y = Loop (one, "") <body = step (int64 i, bool c) => (bool d, float[] kept) {
                d = Identity (c)
                kept = Conv (x, w)
            }>""",
            (1, 2, 1),
            InputError,
        ),
    ],
)
def test_an_input_is_blamed_only_where_another_might_do(nodes, shape, error):
    result = "int64[]" if "ArgMax" in nodes else "float[]"
    text = f"main (float[1, 2, n] x) => ({result} y) {{ {nodes} }}"
    session = Session(parse(text, w=floats(1, 2, 3), one=integer(1)))
    with pytest.raises(error, match="input 'x'" if error is InputError else "^node 'y'"):
        session.run(None, {"x": floats(*shape)})


def test_values_that_are_no_shape():
    model = parse("main (float[6] x, int64[2] shape) => (float[] y) { y = Reshape (x, shape) }")
    with pytest.raises(InputError, match="cannot take input 'shape'"):
        Session(model).run(None, {"x": floats(6), "shape": [4, 2]})
