"""Which nodes the provider takes, and that the answers are the CPU provider's either way."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnx2gpu.importer import registry
from onnx2gpu.provider.versions import release
from tests.oracle import onnxruntime
from tests.provider.sessions import check, model, normal, parts, session

GIVES_OUTER_VALUES = release(onnxruntime.__version__) >= (1, 27)
MIXED = """
mixed (float[n, 3, h, w] x, string[n] word) => (float[n, 16, h, w] y, string[n] twice) {
    c = Conv<pads = [1, 1, 1, 1]>(x, weight)
    r = Relu(c)
    b = ai.onnx.ml.Binarizer<threshold = 0.5>(r)
    twice = StringConcat(word, word)
    k = ai.onnx.ml.LabelEncoder<keys_strings = ["aa", "bb"], values_floats = [1.0, 2.0]>(twice)
    axes = Constant<value = int64[3] {1, 2, 3}>()
    u = Unsqueeze(k, axes)
    s = Add(b, r)
    y = Add(s, u)
}"""
MIXED_FEEDS = [
    {"x": normal(n, 3, h, w), "word": np.array(["a", "b"][:n], object)}
    for n, h, w in ((1, 8, 8), (2, 9, 5))
]
LOOP = """
g (float[4] x, int64 n) => (float[4] y) {
    y = Loop<body = b (int64 i, bool go, float[4] v) => (bool on, float[4] w)
        <float[4] own = {1, 2, 3, 4}> {
        on = Identity(go)
        p = Mul(v, outer)
        q = %s(p)
        r = Add(q, own)
        w = Add(r, x)
    }>(n, "", x)
}"""


def test_a_mixed_model_leaves_what_is_unsupported_or_small_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "onnx2gpu"):
        assert check(model(MIXED, weight=normal(16, 3, 3, 3)), *MIXED_FEEDS) == [["Conv", "Relu"]]
    warnings = "\n".join(x.message for x in caplog.records if x.levelno == logging.WARNING)
    assert "ai.onnx.ml.Binarizer node 'b'" in warnings and "element type string" in warnings
    assert "too little work for the copies: 2 Add, 1 Unsqueeze" in caplog.text


@pytest.mark.parametrize("parallel", [False, True])
def test_no_path_leaves_a_part_and_comes_back(free_copies, parallel):
    found = check(model(MIXED, weight=normal(16, 3, 3, 3)), *MIXED_FEEDS, parallel=parallel)
    assert ["Conv", "Relu"] in [sorted(set(part) - {"Unsqueeze"}) for part in found]
    assert len(found) == 2 and sum(map(len, found)) == 5


def test_a_tiny_model_is_taken_if_it_is_wholly_supported():
    tiny = model("g (float x, float[0, 3] e) => (float y, float[0, 3] f) {y = Neg(x) f = Abs(e)}")
    feed = {"x": np.array(2, np.float32), "e": normal(0, 3)}
    assert check(tiny, feed, alone=True) == [["Abs", "Neg"]]


def test_a_classical_model_stays_on_the_cpu():
    pipeline = """
    g (float[n, 4] x) => (int64[n] label, seq(map(int64, float)) odds) {
        s = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(x)
        z = MatMul(s, w)
        p = Softmax(z)
        label = ArgMax<axis = 1, keepdims = 0>(p)
        odds = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p)
    }"""
    assert check(model(pipeline, w=normal(4, 3)), {"x": normal(5, 4)}) == []


@pytest.mark.skipif(not GIVES_OUTER_VALUES, reason="ONNX Runtime keeps the loop")
def test_a_loop_is_taken_whole():
    feed = {"x": normal(4), "n": np.array(3)}
    assert check(model(LOOP % "Tanh", outer=normal(4)), feed, alone=True) == [["Loop"]]


def test_parts_run_inside_a_loop_that_is_not_supported(free_copies, caplog):
    proto = model(LOOP % "ai.onnx.ml.Binarizer", outer=normal(4))
    with caplog.at_level(logging.INFO, "onnx2gpu"):
        check(proto, {"x": normal(4), "n": np.array(3)})
    assert caplog.text.count("Taken") == 2 and ": 2 Add" in caplog.text
    assert "Loop node 'y': not all of its subgraph is supported" in caplog.text


def test_branches_may_use_one_name_for_different_values(free_copies):
    branches = """
    g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = a () => (float[2] r) <float[2] k = {1, 2}> { r = Add(x, k) },
            else_branch = b () => (float[2] r) <int64[2] k = {1, 0}> { r = Gather(x, k) }>
    }"""
    feeds = [{"c": np.array(c), "x": normal(2)} for c in (True, False)]
    found = check(model(branches), *feeds)
    assert found == ([["If"]] if GIVES_OUTER_VALUES else [["Add"], ["Gather"]])


def test_sequences_are_taken_only_inside_a_part(free_copies):
    inside = (
        "g (float[4] x) => (float[4] y) {s = SplitToSequence(x) y = ConcatFromSequence<axis=0>(s)}"
    )
    assert check(model(inside), {"x": normal(4)}) == [["ConcatFromSequence", "SplitToSequence"]]
    leaving = "g (float[4] x) => (seq(float) s) {n = Neg(x) s = SplitToSequence(n)}"
    assert check(model(leaving), {"x": normal(4)}) == [["Neg"]]


def test_functions_defaults_and_outputs_that_no_node_computes():
    text = """
    g (float[2000] x, float[2000] bias) => (float[2000] y, float[2000] x, float[2000] fixed) {
        y = local.Twice(x, bias)
    }
    <domain: "local", opset_import: ["" : 21]> Twice (a, b) => (d) { c = Add(a, b) d = Add(c, b) }
    """
    proto = model(text, bias=normal(2000), fixed=-normal(2000))
    feeds = {"x": normal(2000)}, {"x": normal(2000), "bias": -normal(2000)}, {"x": -normal(2000)}
    assert check(proto, *feeds) == [["Add", "Add"]]


def test_a_default_that_onnx_runtime_fills_in_need_not_be_known(monkeypatch):
    (known,) = registry.OPERATORS["com.microsoft.QuickGelu"]
    older = replace(known, keywords=known.keywords - {"alpha"})
    monkeypatch.setitem(registry.OPERATORS, known.name, [older])
    text = "g (float[4] x) => (float[4] y) { y = com.microsoft.QuickGelu%s(x) }"
    assert check(model(text % ""), {"x": normal(4)}) == [["QuickGelu"]]
    assert check(model(text % "<alpha = 2.0>"), {"x": normal(4)}) == []


def test_stale_shapes_inside_a_model_are_not_trusted(free_copies):
    text = """
    g (float[n] x) => (float[n] y) <float[1] b> { b = ai.onnx.ml.Binarizer(x) y = Neg(b) }"""
    assert check(model(text), {"x": normal(3)}) == [["Neg"]]


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_outlive_onnx_runtimes_own_use_of_them(tmp_path, is_external):
    weight, x = normal(512, 512), normal(1, 512)
    proto = model("g (float[1, 512] x) => (float[1, 512] y) { y = MatMul(x, w) }", w=weight)
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    opened = session(str(path), alone=True)
    litter = [np.full_like(weight, np.nan) for _ in range(16)]  # It would land in freed memory.
    np.testing.assert_allclose(opened.run(None, {"x": x})[0], x @ weight, atol=1e-3)
    assert parts(opened) == [["MatMul"]] and litter
