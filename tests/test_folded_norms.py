"""Normalisations between products, which have no kernel of their own."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.graph.moments import Moments
from onnx2gpu.planner import moments
from onnx2gpu.planner.mma.engine import Tile
from tests.oracle import (
    Example,
    check,
    configurations,
    const,
    fuses_attention,
    node,
    normal,
    uniform,
)
from tests.planning import DEVICES, compiled, kernels_of, model_of, pick_tiles
from tests.test_half_precision import repaired

WIDTH = 72
OPSET = 23


def vector(length=WIDTH, dtype=np.float32):
    return const(uniform(0.5, 1.5, length, dtype=dtype))


def dense(x, columns=WIDTH, dtype=np.float32):
    weights = const(normal(WIDTH, columns, scale=WIDTH**-0.5, dtype=dtype))
    return node("Add", node("MatMul", x, weights), vector(columns, dtype))


def hidden(rows=21):
    return dense(normal(2, rows, WIDTH))


def layer_norm(x):
    return node("LayerNormalization", x, vector(), vector())


def spelled_out(x):
    deviations = node("Sub", x, node("ReduceMean", x, [-1]))
    variance = node("ReduceMean", node("Pow", deviations, 2.0), [-1])
    normal_ = node("Div", deviations, node("Sqrt", node("Add", variance, 1e-5)))
    return node("Add", node("Mul", vector(), normal_), vector())


def post_norm(x):
    for _ in range(2):
        y = layer_norm(x)
        x = node("Add", y, dense(node("Relu", dense(y))))
    return x


def pre_norm(x):
    for _ in range(2):
        y = layer_norm(x)
        x = node("Add", x, dense(node("Mul", dense(y), dense(y))))
    return dense(x)


def in_float16():
    x = dense(normal(21, WIDTH, dtype=np.float16), dtype=np.float16)
    gains = vector(dtype=np.float16), vector(dtype=np.float16)
    return dense(node("LayerNormalization", x, *gains), dtype=np.float16)


FOLDED = {
    "operator": dense(layer_norm(hidden()), 40),
    "spelled-out": dense(spelled_out(hidden())),
    "rms": dense(node("RMSNormalization", hidden(), vector())),
    "no-bias": node("MatMul", layer_norm(hidden()), const(normal(WIDTH, 20))),
    "rows-reordered": dense(node("Transpose", layer_norm(hidden()), perm=[1, 0, 2])),
    "first-token": dense(node("Gather", layer_norm(hidden()), 0, axis=1)),
    "post-norm": post_norm(hidden()),
    "pre-norm": pre_norm(hidden()),
    "float16": in_float16(),
}
SHARED = layer_norm(hidden())
APART = {
    "of-an-input": [dense(layer_norm(normal(21, WIDTH)))],
    "is-an-output": [dense(SHARED), SHARED],
    "is-also-summed": [dense(SHARED), node("ReduceMax", SHARED, [1])],
    "activation-between": [dense(node("Relu", layer_norm(hidden())))],
    "columns-reordered": [dense(node("Transpose", layer_norm(hidden(WIDTH)), perm=[0, 2, 1]))],
    "gain-by-row": [dense(node("Mul", layer_norm(hidden()), const(normal(21, 1))))],
    "over-two-axes": [dense(node("LayerNormalization", hidden(), vector(), axis=1))],
    "large-product": [dense(layer_norm(hidden(8192)), 1024)],
    "weights-are-an-input": [node("MatMul", layer_norm(hidden()), normal(WIDTH, 40))],
}


def has_moments(kernels):
    return any(isinstance(x, Moments) for kernel in kernels for x in kernel.operands)


@pytest.mark.parametrize("name", FOLDED)
def test_only_products_remain(name):
    assert {kernel.family for kernel in kernels_of(FOLDED[name], opset=OPSET)} == {"matmul"}


@pytest.mark.parametrize("name", APART)
def test_near_misses_keep_their_kernel(name):
    assert not has_moments(kernels_of(*APART[name]))


@pytest.mark.parametrize(
    "options",
    [DEVICES["large-fp32"], replace(DEVICES["large-fp16"], is_decoder=True)],
    ids=["float32", "decoder"],
)
def test_other_plans_keep_their_weights(options):
    assert not has_moments(compiled(model_of(FOLDED["operator"]), options)[0].kernels)


@configurations("fp16")
@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDED)
def test_values(name, precision):
    check(FOLDED[name], precision=precision, opset=OPSET)


@pytest.mark.slow
@configurations("fp16", "no-layouts")
def test_open_rows(precision):
    check(post_norm(hidden("n")), sizes=[{"n": 33}, {"n": 17}], precision=precision)


@pytest.mark.slow
@configurations("fp16")
@pytest.mark.parametrize(
    "wanted",
    [lambda x: x.splits > 1, lambda x: x.passes > 1, lambda x: x.columns <= 16],
    ids=["split", "in-bands", "narrow"],
)
def test_other_tiles(wanted, precision, monkeypatch):
    def pick(_, tiles):
        return next((x for x in tiles if isinstance(x, Tile) and wanted(x)), tiles[0])

    pick_tiles(monkeypatch, pick)
    check(post_norm(hidden()), precision=precision)


@pytest.mark.slow
@configurations("fp16")
def test_many_parts_are_joined_by_a_kernel(precision, monkeypatch):
    monkeypatch.setattr(moments, "MAX_JOINED_PARTS", 0)
    assert kernels_of(FOLDED["operator"])[1].family.startswith("join")
    check(FOLDED["operator"], precision=precision)


@pytest.mark.slow
@configurations("fp16")
def test_rows_that_are_a_products_columns_get_a_pass_of_their_own(precision):
    result = dense(layer_norm(node("Transpose", dense(normal(WIDTH, WIDTH), 40))))
    assert "moments" in [kernel.family for kernel in kernels_of(result)]
    check(result, precision=precision)


@configurations("fp16")
def test_a_mean_cancels_even_where_all_weights_round_alike(precision):
    if not fuses_attention():
        pytest.skip("the device has no matrices")
    x = node("Add", hidden(), 12.0)
    weights = np.where(np.random.default_rng(0).random((WIDTH, 40)) < 0.9, 1.0004, -1)
    y = node("LayerNormalization", x, const(np.ones(WIDTH, np.float32)))
    result = node("MatMul", y, const(weights.astype(np.float32)))
    session = check(result, precision=precision)
    dispatches = session.profile(Example(result).feeds(), repeats=0).dispatches
    assert "reduce" not in [x.kernel for x in dispatches]


@pytest.mark.parametrize(
    ("precision", "offset", "factor"),
    [
        ("fp16", 300.0, 1.0),
        pytest.param("fp16", 0.0, 500.0, marks=pytest.mark.slow),
    ],
    ids=["large-mean", "overflow"],
    indirect=["precision"],
)
def test_what_rounding_would_spoil_is_repaired(precision, offset, factor):
    x = node("Mul", node("Mul", node("Add", hidden(), offset), factor), factor)
    assert repaired(check(dense(layer_norm(x)), precision=precision))
