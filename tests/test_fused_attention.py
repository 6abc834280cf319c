"""Attention that is spelled out becomes one kernel on matrices, and stays right at its edges."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx2gpu
from onnx2gpu.planner.costs import attention as costs
from onnx2gpu.planner.kernels import attention
from tests.oracle import configurations, fuses_attention, node, normal
from tests.planning import kernels_of, pick_tiles

FUSED = "attention" if fuses_attention() else "fma_attention"
MODEL = """
<ir_version: 10, opset_import: ["": 17]>
attention (float[b, 2, m, {0}] q, float[b, 2, {0}, n] k,
           float[b, 2, n, {1}] v, float[b, 1, 1, n] mask)
    => (float[b, m, 2, {1}] y {2}) {{
    scale = Constant<value_float = 0.25>()
    products = MatMul(q, k)
    scaled = Mul(products, scale)
    logits = Add(scaled, mask)
    weights = Softmax(logits)
    heads = MatMul(weights, v)
    y = Transpose<perm = [0, 2, 1, 3]>(heads)
}}
"""


def sessions(width, value_width, more_outputs=""):
    model = onnx.parser.parse_model(MODEL.format(width, value_width, more_outputs))
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    return onnx2gpu.Session(model, precision="fp16"), oracle


def inputs(width, value_width, batch, queries, keys):
    shapes = {
        "q": (batch, 2, queries, width),
        "k": (batch, 2, width, keys),
        "v": (batch, 2, keys, value_width),
        "mask": (batch, 1, 1, keys),
    }
    random = np.random.default_rng(keys)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def families(session, feed):
    return [dispatch.kernel for dispatch in session.profile(feed, repeats=0).dispatches]


def assert_close(session, oracle, feed):
    for got, want in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=6e-3)


SLOW = pytest.mark.slow


@pytest.fixture(params=["in step", pytest.param("lagging", marks=SLOW)])
def either_loop(request, monkeypatch):
    monkeypatch.setattr(costs, "LEAST_LAGGING_STEPS", 0 if request.param == "lagging" else 1000)


@configurations("no-layouts", slow=["fp16"])
@pytest.mark.parametrize(
    ("width", "value_width", "rank"),
    [(15, 20, -1), pytest.param(64, 64, 0, marks=SLOW), pytest.param(80, 8, 1, marks=SLOW)],
)
def test_it_is_one_kernel_for_any_lengths(monkeypatch, precision, width, value_width, rank):
    pick_tiles(monkeypatch, lambda _, candidates: candidates[rank])
    monkeypatch.setattr(costs, "LEAST_LAGGING_STEPS", 1)
    session, oracle = sessions(width, value_width)
    for shape in [(2, 19, 150), (2, 45, 67), (3, 200, 9)]:
        feed = inputs(width, value_width, *shape)
        assert_close(session, oracle, feed)
    assert families(session, feed) == [FUSED]


@SLOW
@configurations("fp16")
@pytest.mark.parametrize(("width", "value_width"), [(40, 20), (8, 50)])
def test_workgroups_share_a_wide_head(monkeypatch, precision, width, value_width):
    monkeypatch.setattr(attention, "MAX_PART_WIDTH", 32)
    session, oracle = sessions(width, value_width)
    assert_close(session, oracle, inputs(width, value_width, 2, 45, 67))


@pytest.mark.parametrize(
    ("width", "device", "is_fused"),
    [
        (72, "large-fp16", True),
        (256, "large-fp16", True),
        (264, "large-fp16", False),
        (128, "large-fp32", True),
        (136, "large-fp32", False),
    ],
)
def test_the_widest_heads(width, device, is_fused):
    y = node("Attention", *(normal(1, 2, 300, width) for _ in "qkv"))
    assert (kernels_of(y, device=device, opset=23)[-1].family == "attention") == is_fused


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
@pytest.mark.usefixtures("either_loop")
def test_masks_may_hide_whole_blocks(hidden):
    session, oracle = sessions(16, 16)
    feed = inputs(16, 16, 2, 10, 200)
    feed["mask"][0, ..., :140] = feed["mask"][1, ..., 3:] = hidden
    assert_close(session, oracle, feed)


@pytest.mark.parametrize("slope", [0.1, 0.3, -5.0, 1e6, -1e6, 1e35])
@pytest.mark.usefixtures("either_loop")
def test_logits_may_rise_or_fall_along_the_keys(slope):
    """Weights are taken under an old maximum for as long as halves can hold them."""
    session, oracle = sessions(16, 16)
    feed = inputs(16, 16, 2, 10, 200)
    feed["mask"][0] = slope * np.arange(200)
    feed["mask"][1] = slope * (np.arange(200) // 40 + 28)
    feed["q"][1] = 0  # Equal logits must get equal weights, however large.
    assert_close(session, oracle, feed)


@pytest.mark.usefixtures("either_loop")
def test_an_infinite_value_in_the_last_key_stays_infinite():
    session, _ = sessions(16, 16)
    feed = inputs(16, 16, 2, 10, 200)
    feed["q"] *= 0
    feed["v"][1, 0, -1, 3] = np.inf
    (y,) = session.run(None, feed)
    assert (y[1, :, 0, 3] == np.inf).all()
    assert np.isfinite(y).sum() == y.size - 10


@pytest.mark.usefixtures("either_loop")
def test_nan_stays_in_its_row():
    session, _ = sessions(16, 16)
    feed = inputs(16, 16, 2, 10, 200)
    feed["q"][1, 0, 4, 2] = np.nan
    (y,) = session.run(None, feed)
    assert np.isnan(y[1, 4, 0]).all()
    assert np.isnan(y).sum() == 16


def test_weights_that_are_wanted_too_are_stored():
    session, oracle = sessions(16, 16, ", float[b, 2, m, n] weights")
    feed = inputs(16, 16, 1, 10, 30)
    assert_close(session, oracle, feed)
    assert families(session, feed) == ["matmul", "reduce", "matmul"]


@pytest.mark.usefixtures("either_loop")
def test_padding_that_sees_no_key_needs_no_redo():
    hidden = "is_nan = IsNaN(weights) zero = Constant<value_float = 0.0>() "
    hidden += "safe = Where(is_nan, zero, weights) heads = MatMul(safe, v)"
    text = MODEL.format(16, 16, "").replace("heads = MatMul(weights, v)", hidden)
    model, feed = onnx.parser.parse_model(text), inputs(16, 16, 2, 10, 30)
    feed["mask"][1] = -np.inf
    session = onnx2gpu.Session(model, precision="fp16")
    assert_close(session, onnxruntime.InferenceSession(model.SerializeToString()), feed)
    assert families(session, feed) == [FUSED]


def test_float64_keeps_off_matrices():
    q, k, v = (normal(4, 128, 128, dtype=np.float64) for _ in range(3))
    y = node("MatMul", node("Softmax", node("MatMul", q, k)), v)
    assert {kernel.family for kernel in kernels_of(y, device="large-fp32")} == {"reduce"}
