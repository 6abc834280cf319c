"""The Python API beyond a plain call."""

import copy
import inspect
import itertools
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from onnx.parser import parse_model

import onnx2gpu
from onnx2gpu_runtime.devices.device import open_device
from onnx2gpu_runtime.memory.transfers import Transfers
from tests.text_models import segments

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
MODEL = parse_model(
    HEADER
    + """
    g (float[n, 300] x) => (float[n, 300] doubled, float[n, 1] sums, float[n, 300] same,
                            float[n, 300] twin, int64[2] shape, float[1] two)
    <float[1] two = {2}, int64[1] axes = {1}> {
        doubled = Mul(x, two)
        sums = ReduceSum(x, axes)
        same = Identity(x)
        twin = Identity(doubled)
        shape = Shape(x)
    }"""
)
NAMES = [output.name for output in MODEL.graph.output]
X = np.arange(600, dtype=np.float32).reshape(2, 300)
EXPECTED = [2 * X, X.sum(1, keepdims=True), X, 2 * X, np.int64([2, 300]), np.float32([2])]


@pytest.fixture(scope="module")
def session():
    return onnx2gpu.Session(MODEL)


def assert_equal(got, want):
    for one, other in zip(got, want, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_outputs_share_no_memory(session):
    outputs = session.run(None, {"x": X})
    assert_equal(outputs, EXPECTED)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([X, *outputs], 2))
    assert all(output.flags.writeable for output in outputs)


def test_outputs_come_in_the_order_asked_for(session):
    outputs = session.run(["sums", "doubled", "sums"], {"x": X.tolist()})
    assert_equal(outputs, [EXPECTED[1], EXPECTED[0], EXPECTED[1]])
    assert not np.shares_memory(outputs[0], outputs[2])


def test_every_kind_of_output_can_stay_on_the_device(session):
    outputs = session.run(None, {"x": X}, on_device=True)
    assert all(isinstance(output, onnx2gpu.DeviceArray) for output in outputs)
    assert_equal([output.numpy() for output in outputs], EXPECTED)


def test_device_outputs_feed_calls_and_sessions_without_a_transfer(session, monkeypatch):
    other, x = onnx2gpu.Session(MODEL), session.upload("x", X)

    def chain():
        state = x
        for model in (session, other, session):
            state, sums = model.run(["doubled", "sums"], {"x": state}, on_device=["doubled"])
        return state, sums

    chain()
    with monkeypatch.context() as patch:
        patch.delattr(Transfers, "read")
        patch.delattr(Transfers, "write")
        state, sums = chain()
    assert_equal([state.numpy(), sums, x.numpy()], [8 * X, 4 * EXPECTED[1], X])


def test_empty_output_on_the_device(session):
    (empty,) = session.run(["doubled"], {"x": X[:0]}, on_device=True)
    assert_equal(session.run(["doubled"], {"x": empty}), [X[:0]])


def test_every_kind_of_output_can_fill_an_array(session):
    into = {
        name: np.zeros_like(want, order="F") for name, want in zip(NAMES, EXPECTED, strict=True)
    }
    outputs = session.run(None, {"x": X}, into=into)
    assert all(output is into[name] for name, output in zip(NAMES, outputs, strict=True))
    assert_equal(outputs, EXPECTED)


def test_a_filled_array_is_not_returned_for_another_output(session):
    into = {"doubled": np.zeros_like(X)}
    doubled, twin = session.run(["doubled", "twin"], {"x": X}, into=into)
    assert_equal([doubled, twin], [2 * X, 2 * X])
    assert not np.shares_memory(doubled, twin)


SPARE = np.zeros_like(X)


@pytest.mark.parametrize(
    ("names", "keywords", "message"),
    [
        (["nope"], {}, "the model's outputs are"),
        ("sums", {}, "the model's outputs are"),
        (["sums"], {"on_device": ["doubled"]}, "on_device takes"),
        (None, {"on_device": "sums"}, "on_device takes"),
        (None, {"into": [SPARE]}, "into takes a dict"),
        (None, {"into": {"doubled": SPARE}, "on_device": True}, "into takes a dict"),
        (None, {"into": {"doubled": X[::-1]}}, "shares memory with an input"),
        (None, {"into": {"doubled": SPARE, "twin": SPARE}}, "shares memory with into"),
        (None, {"into": {"doubled": np.broadcast_to(SPARE, X.shape)}}, "writable"),
        (None, {"into": {"doubled": SPARE[:1]}}, r"'doubled' is float32 of shape \(2, 300\)"),
        (None, {"into": {"shape": np.int32([0, 0])}}, "'shape' is int64"),
    ],
)
def test_bad_requests_are_refused(session, names, keywords, message):
    with pytest.raises(onnx2gpu.InputError, match=message):
        session.run(names, {"x": X}, **keywords)


def test_stream_keeps_order_while_the_caller_reuses_its_buffer(session):
    def feeds(buffer):
        for number in itertools.count():
            buffer[:] = number
            yield {"x": buffer[: 1 + number % 2]}

    results = itertools.islice(session.stream(feeds(np.empty_like(X)), ["doubled"]), 30)
    want = [np.full((1 + number % 2, 300), 2 * number, np.float32) for number in range(30)]
    assert_equal([doubled for (doubled,) in results], want)


def test_streams_chain_on_the_device(session, monkeypatch):
    first = session.stream(({"x": X * n} for n in range(5)), ["doubled"], on_device=True)
    with monkeypatch.context() as patch:
        patch.setattr(onnx2gpu.DeviceArray, "numpy", lambda _: pytest.fail("it was downloaded"))
        second = list(session.stream(({"x": x} for (x,) in first), ["doubled"], on_device=True))
    assert_equal([x.numpy() for (x,) in second], [X * n * 4 for n in range(5)])


def test_stream_has_several_calls_under_way():
    barrier = threading.Barrier(3, timeout=60)

    class Meeting(onnx2gpu.Session):
        def run(self, *arguments, **options):
            barrier.wait()
            return super().run(*arguments, **options)

    assert len(list(Meeting(MODEL).stream([{"x": X}] * 6, depth=3))) == 6


@pytest.mark.parametrize("bad", [lambda: {"y": X}, lambda: {}["missing"]])
def test_stream_gives_all_results_before_an_error(session, bad):
    results = session.stream(make() for make in [lambda: {"x": X}] * 2 + [bad])
    assert_equal(next(results), EXPECTED)
    assert_equal(next(results), EXPECTED)
    with pytest.raises((onnx2gpu.InputError, KeyError)):
        next(results)


def test_closing_frees_memory_and_keeps_outputs():
    with onnx2gpu.Session(MODEL) as session:
        (kept,) = session.run(["doubled"], {"x": X}, on_device=True)
        before = open_device().allocated_bytes
        session.run(None, {"x": np.zeros((20_000, 300), np.float32)})
        assert open_device().allocated_bytes > before + 20_000 * 300 * 4
    assert open_device().allocated_bytes <= before
    assert_equal([kept.numpy()], [2 * X])
    session.close()
    for use in (lambda: session.run(None, {"x": X}), lambda: pickle.dumps(session)):
        with pytest.raises(onnx2gpu.Error, match="closed"):
            use()


def test_pickle_outlives_the_file_and_needs_no_driver_until_it_runs(tmp_path):
    path = onnx2gpu.convert(MODEL, tmp_path / "model.bin")
    data = pickle.dumps(onnx2gpu.Session(path, precision="fp16"))
    path.unlink()
    restored = pickle.loads(data)
    assert restored.precision == "fp16"
    assert_equal(restored.run(["doubled"], {"x": X}), [2 * X])
    code = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).get_inputs();"
        "assert not {'onnx', 'onnx2gpu_runtime.vulkan.vk'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], input=data, check=True)


def test_copies_are_independent(session):
    for other in (session.with_device(0), copy.deepcopy(session)):
        assert_equal(other.run(None, {"x": X}), EXPECTED)
        assert other.device == onnx2gpu.devices()[0]
        other.close()
    assert_equal(session.run(None, {"x": X}), EXPECTED)
    with pytest.raises(onnx2gpu.DeviceError, match="no device 99"):
        session.with_device(99)


def test_profile_counts_the_work_of_a_product():
    text = "g (float[8, 32] a, float[32, 16] b) => (float[8, 16] c) { [product] c = MatMul(a, b) }"
    feed = {"a": np.ones((8, 32), np.float32), "b": np.ones((32, 16), np.float32)}
    profile = onnx2gpu.Session(parse_model(HEADER + text)).profile(feed)
    (dispatch,) = profile.dispatches
    assert (dispatch.nodes, dispatch.operations) == (("product",), 2 * 8 * 32 * 16)
    assert dispatch.nbytes >= 4 * (8 * 32 + 32 * 16 + 8 * 16)
    assert dispatch.seconds > 0


def test_profile_describes_the_plan_that_keeps_outputs_on_the_device():
    session, feed = onnx2gpu.Session(MODEL), {"x": np.ones((2, 300), np.float32)}
    assert session.profile(feed, repeats=0, on_device=True).dispatches
    session.run(None, feed, on_device=True)
    assert segments(session).planned == 1


@pytest.mark.parametrize(
    ("name", "code", "codes"), [("int4", 22, [-8, 1, 7]), ("uint4", 21, [0, 1, 15])]
)
def test_a_four_bit_output_has_its_declared_type(name, code, codes):
    text = f"""g (float[3] x) => ({name}[3] y) <float scale = {{1}}> {{
        y = QuantizeLinear <output_dtype = {code}> (x, scale)
    }}"""
    (y,) = onnx2gpu.Session(parse_model(HEADER + text)).run(None, {"x": [-20.0, 1.0, 20.0]})
    assert (y.dtype.name, y.tolist()) == (name, codes)


def test_inputs_that_disagree_on_a_dimension_are_named_if_the_model_fails():
    text = "g (float[n] a, float[n] b) => (float[n] c) { c = Add(a, b) }"
    session = onnx2gpu.Session(parse_model(HEADER + text))
    assert session.run(None, {"a": [1.0, 2.0], "b": [1.0]})[0].tolist() == [2, 3]
    with pytest.raises(onnx2gpu.InputError, match="'n' is 2 in input 'a', but 3 in input 'b'"):
        session.run(None, {"a": session.upload("a", [1.0, 2.0]), "b": [1.0, 2.0, 3.0]})


def test_public_names_exist_and_have_docstrings():
    values = [getattr(onnx2gpu, name) for name in onnx2gpu.__all__]
    values += [getattr(onnx2gpu.ort, name) for name in onnx2gpu.ort.__all__]
    for owner in (onnx2gpu.Session, onnx2gpu.ort.InferenceSession):
        values += [getattr(owner, name) for name in dir(owner) if not name.startswith("_")]
    assert [value for value in values if not inspect.getdoc(value)] == []
    assert not hasattr(onnx2gpu, "nope")
