"""`into` takes device arrays. It updates a cache of fixed size in place, and changes no other."""

import random

import numpy as np
import pytest
from onnx import helper

import onnx2gpu
from models import decoders
from models.generation import Decoder
from tests.decoding import Oracle, decode
from tests.oracle import relative_error
from tests.text_models import assert_same, floats, integer, parse, segments


def opened(text, precision=None, **weights):
    return onnx2gpu.Session(with_opset_24(text, **weights), precision=precision)


def with_opset_24(text, **weights):
    model = parse(text, **weights)
    del model.opset_import[:]
    model.opset_import.extend(map(helper.make_opsetid, ["", "com.microsoft"], [24, 1]))
    return model


def updates(session):
    """For each plan, how many caches it writes in place."""
    return sorted(len(variant.plan.updates) for variant in segments(session).kept())


def scattered(cache, x, starts):
    result = cache.copy()
    for row, start in enumerate(starts):
        result[row, (start + np.arange(x.shape[1])) % cache.shape[1]] = x[row]
    return result


TWO_CACHES = """
    main (float[2, n, 5] a, float[2, n, 5] b, float[2, 2, 5] x, int64[2] at)
            => (float[2, n, 5] new_a, float[2, n, 5] new_b, float[2, m, 5] longer) {
        new_a = TensorScatter <axis = 1> (a, x, at)
        new_b = TensorScatter <axis = 1, mode = "circular"> (b, x, at)
        longer = Concat <axis = 1> (a, x)
    }"""


def test_only_the_arrays_in_into_change():
    choose, session = random.Random(0), opened(TWO_CACHES)
    values = {session.upload("a", x): x for x in (floats(2, 8, 5, seed=i) for i in range(3))}
    feed = {"a": floats(2, 7, 5), "b": floats(2, 7, 5), "x": floats(2, 2, 5), "at": [0, 0]}
    (longer,) = session.run(["longer"], feed, on_device=True)
    values |= {x: x.numpy() for x in (longer[:, :8], longer[:, :8])}
    whole = longer.numpy()
    for step in range(60):
        a, b = choose.choices(list(values), k=2)
        x, at = floats(2, 2, 5, seed=step), [choose.randrange(7), choose.randrange(7)]
        into = choose.choice([{"new_a": a}, {"new_b": b}, {"new_b": a}])
        if a is not b and step % 2:
            into = choose.choice([{"new_a": a, "new_b": b}, {"new_a": b, "new_b": a}])
        want = {"new_a": scattered(values[a], x, at), "new_b": scattered(values[b], x, at)}
        got = session.run(list(want), {"a": a, "b": b, "x": x, "at": at}, into=into)
        for name, array in zip(want, got, strict=True):
            assert array is into.get(name, array)
            np.testing.assert_array_equal(array, want[name])
        values |= {array: want[name] for name, array in into.items()}
        for array, expected in (*values.items(), (longer, whole)):
            np.testing.assert_array_equal(array.numpy(), expected)
    assert set(updates(session)) == {0, 1, 2}


def test_writes_wrap_around_or_fail_and_spoil_nothing():
    session, before, x = opened(TWO_CACHES), floats(2, 8, 5), floats(2, 2, 5, seed=1)
    a, b = session.upload("a", before), session.upload("b", before)
    feed = {"a": a, "b": b, "x": x, "at": [7, -1]}
    session.run(["new_b"], feed, into={"new_b": b})
    np.testing.assert_array_equal(b.numpy(), scattered(before, x, [7, 7]))
    with pytest.raises(onnx2gpu.InputError, match="out of range"):
        session.run(["new_a"], feed, into={"new_a": a})
    np.testing.assert_array_equal(a.numpy(), before)
    assert updates(session) == [1, 1]


@pytest.mark.parametrize(("read", "in_place"), [("new", 1), ("cache", 0)])
def test_a_redo_in_float32_finds_what_it_reads(read, in_place):
    text = f"""
        main (float[1, 8, 32] cache, float[1, 4, 32] x) => (float[1, 8, 32] new, float total) {{
            large = MatMul (x, up)
            y = MatMul (large, down)
            new = TensorScatter (cache, y)
            total = ReduceMax <keepdims = 0> ({read})
        }}"""
    up, down, x = floats(32, 32) * 100, floats(32, 32, seed=1) / 100, floats(1, 4, 32) * 1000
    session, before = opened(text, "fp16", up=up, down=down), floats(1, 8, 32)
    cache = session.upload("cache", before)
    _, total = session.run(None, {"cache": cache, "x": x}, into={"new": cache})
    assert segments(session).compiler.repairs.repaired and updates(session) == [in_place]
    want = scattered(before, x @ up @ down, [0])
    assert_same(cache.numpy(), want, "fp16")
    assert_same(total, np.array((want if in_place else before).max()), "fp16")


def test_an_input_that_is_returned_is_the_one_from_before():
    session = opened("""
        main (float[n] x) => (float[n] negated, float[n] same) {
            negated = Neg (x)
            same = Identity (x)
        }""")
    x = session.upload("x", before := floats(100))
    negated, same = session.run(None, {"x": x}, on_device=True, into={"negated": x})
    assert negated is x
    np.testing.assert_array_equal([x.numpy(), same.numpy()], [-before, before])
    for into, message in (
        ({"negated": x, "same": x}, "one DeviceArray for two outputs"),
        ({"negated": x[:3]}, r"'negated' is float32 of shape \(100,\)"),
        ({"other": x}, "into takes a dict"),
    ):
        with pytest.raises(onnx2gpu.InputError, match=message):
            session.run(None, {"x": x}, into=into)


SHARED_BUFFERS = {
    "GroupQueryAttention": """
        lengths = ReduceSum <keepdims = 0> (mask, one)
        last = Sub (lengths, one)
        seqlens = Cast <to = 6> (last)
        size = Shape <start = 1> (mask)
        total = Cast <to = 6> (size)
        y, new_k, new_v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
            (x, x, x, k, v, seqlens, total)""",
    "MultiHeadAttention": """
        y, new_k, new_v = com.microsoft.MultiHeadAttention <num_heads = 2>
            (x, x, x, "", "", "", k, v, used)""",
}


@pytest.mark.parametrize("nodes", SHARED_BUFFERS.values(), ids=SHARED_BUFFERS)
def test_a_shared_buffer_is_written_in_place(nodes):
    ports = "float[1, 2, n, 8] {}k, float[1, 2, n, 8] {}v"
    text = f"""
        main (float[1, 1, 16] x, int64[1, m] mask, int32[1] used, {ports.format("", "")})
            => (float[1, 1, 16] y, {ports.format("new_", "new_")}) {{ {nodes} }}"""
    session = opened(text, one=integer([1]))
    heads, buffer = floats(1, 2, 20, 8), np.full((1, 2, 24, 8), np.nan, np.float32)
    buffer[:, :, :2] = heads[:, :, :2]
    k, v = session.upload("k", buffer), session.upload("v", buffer)
    for used in range(2, 20):
        x, seen = heads[:, :, used], heads[:, :, : used + 1]
        feed = {"x": x.reshape(1, 1, 16), "mask": [[1] * (used + 1)], "used": [used], "k": k}
        y, *_ = session.run(None, feed | {"v": v}, into={"new_k": k, "new_v": v})
        weights = np.exp(x[:, :, None] @ seen.mT / np.float32(8**0.5))
        assert_same(y, (weights / weights.sum(-1, keepdims=True) @ seen).reshape(y.shape))
    buffer[:, :, :20] = heads
    np.testing.assert_array_equal([k.numpy(), v.numpy()], [buffer, buffer])
    assert updates(session) == [2] and session._executor._idle[0].workspace.recorded == 1


@pytest.mark.slow
def test_a_decoder_records_its_step_once(tmp_path):
    shape = decoders.Shape(layers=1, width=64, inner=64, heads=4, kv_heads=2, vocabulary=32)
    path = decoders.write(tmp_path / "model.onnx", shape, spelling="opset24")
    session, prompt, forced = onnx2gpu.Session(path), [[1, 2, 3]], np.arange(20)[:, None]
    got, want = (decode(Decoder(x), prompt, 20, forced) for x in (session, Oracle(path)))
    assert relative_error(got, want) < 1e-2
    assert updates(session) == [0, 2] and session._executor._idle[0].workspace.recorded == 2
