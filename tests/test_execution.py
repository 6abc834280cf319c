"""Models as exporters leave them, from the feed to the results."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import onnx2gpu
from onnx2gpu.conversion import load_model
from onnx2gpu.model.graphjson import decode, encode
from tests import protos
from tests.text_models import assert_same, compare, floats, integer, parse, segments

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_outputs_that_are_inputs_constants_or_intermediates():
    model = parse(
        """
        main (float[n] x) => (float[n] x, float[3] w, float[3] folded, float[n] middle,
                float[n] y, float[n] same, int64[1] shape, float[90, 90] spread) {
            folded = Neg (w)
            middle = Exp (x)
            y = Add (middle, x)
            same = Identity (y)
            shape = Shape (y)
            lengths = Constant <value = int64[2] {90, 90}> ()
            spread = ConstantOfShape <value = float[1] {2}> (lengths)
        }""",
        w=floats(3),
    )
    feed = {"x": floats(100)}
    session = compare(model, feed, {"x": floats(2)})
    first = session.run(None, feed)
    expected = [x.copy() for x in first]
    for number, x in enumerate(first):
        assert not any(np.shares_memory(x, other) for other in [feed["x"], *first[:number]])
        x[...] = 0
    assert_same(session.run(None, feed), expected)


def test_scalars_and_empty_tensors():
    model = parse("""
        main (float s, float[n, k] a, float[k, m] b) => (float t, float[n, m] p, float sum) {
            t = Mul (s, s)
            product = MatMul (a, b)
            p = Add (product, t)
            sum = ReduceSum <keepdims = 0> (p)
        }""")
    shapes = [(0, 3, 2), (2, 3, 2), (2, 0, 2), (0, 0, 0), (2, 3, 0), (1, 1, 1), (2, 3, 2)]
    compare(model, *({"s": floats(), "a": floats(n, k), "b": floats(k, m)} for n, k, m in shapes))


def test_overridable_initializers_inside_and_outside_a_branch():
    model = parse(
        """
        main (float[6] x, bool flag, float[6] w, int64[2] shape) => (float[?, ?] y) {
            a = Mul (x, w)
            b = If (flag) <
                then_branch = one () => (float[6] p) { p = Add (a, w) },
                else_branch = other () => (float[6] q) { q = Identity (w) }>
            y = Reshape (b, shape)
        }""",
        w=floats(6, seed=1),
        shape=integer([2, 3]),
    )
    overrides = [{}, {"w": floats(6, seed=2)}, {"shape": integer([6, 1])}, {}]
    feeds = [{"x": floats(6), "flag": np.array(f), **o} for o in overrides for f in (True, False)]
    compare(model, *feeds)


def extremes(dtype):
    if dtype == np.bool_:
        return np.array([True, False, False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.max, limits.max - 1, 1], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([limits.min, limits.max, limits.tiny, 1 + limits.eps], dtype)


@pytest.mark.parametrize("name", ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("repeats", [1, 25])
def test_every_type_is_exact_through_kernels_and_loops(name, repeats):
    dtype = np.dtype(name)
    kind = helper.tensor_dtype_to_string(helper.np_dtype_to_tensor_dtype(dtype))[12:].lower()
    model = parse(f"""
        main (int64 count, {kind}[4, n] x) => ({kind}[?, ?] y, {kind}[?, ?, ?] all) {{
            y, all = Loop (count, "", x) <body = step (int64 i, bool go, {kind}[?, ?] old)
                    => (bool again, {kind}[?, ?] new, {kind}[?, ?] kept) {{
                again = Identity (go)
                new = Transpose (old)
                kept = Concat <axis = 0> (x, x)
            }}>
        }}""")
    x = np.repeat(extremes(dtype)[:, None], repeats, axis=1)
    y, stacked = onnx2gpu.Session(model).run(None, {"count": integer(3), "x": x})
    for got, want in (y, x.T), (stacked, np.stack([np.concatenate([x, x])] * 3)):
        assert (got.dtype, got.shape, got.tobytes()) == (dtype, want.shape, want.tobytes())


def test_an_input_that_the_host_reads_keeps_its_value_on_the_device():
    model = parse("""
        main (int64[n] x, int64[1] end) => (int64[?] head, int64[n] sums) {
            zero = Constant <value = int64[1] {0}> ()
            head = Slice (x, zero, end)
            sums = Add (x, end)
        }""")
    ends = 2, 3, 2**31, 2**40 + 1, -(2**40), 2
    compare(model, *({"x": np.arange(70), "end": integer([end])} for end in ends))


def test_a_size_from_a_long_input_that_a_kernel_reads_too():
    model = parse("""
        main (int64[60] x, int64[60] counts) => (int64[?] head, int64[60] sums) {
            zero = Constant <value = int64[1] {0}> ()
            end = Gather (counts, zero)
            head = Slice (x, zero, end)
            sums = Add (x, counts)
        }""")
    compare(model, *({"x": np.arange(60), "counts": np.arange(60) + n} for n in (1, 5)))


def test_a_shape_that_the_device_computes():
    model = parse("""
        main (float[n] x) => (float[?] y) {
            best = ArgMax (x)
            zero = Constant <value = int64[1] {0}> ()
            head = Slice (x, zero, best)
            y = Neg (head)
        }""")
    session = compare(model, *({"x": floats(200, seed=seed)} for seed in range(20)))
    assert not any("x" in segment.signature.pinned for segment in segments(session).kept())
    assert segments(session).planned <= 4


def test_sizes_in_data_at_the_first_node_and_twice_in_a_row():
    model = parse("""
        main (float[n] x) => (int64[2, ?] y) {
            places = NonZero (x)
            y = NonZero (places)
        }""")
    compare(model, *({"x": floats(n).clip(0)} for n in (200, 9, 1, 201)))


def test_an_index_out_of_range_is_named_and_the_session_goes_on():
    model = parse("""
        main (float[5, 3] x, int64[n] at) => (float[?, 3] y) { ["lookup"] y = Gather (x, at) }""")
    session, x = onnx2gpu.Session(model), floats(5, 3)
    for bad in (5, -6):
        with pytest.raises(onnx2gpu.InputError, match=f"index {bad} .* length 5, in .*'lookup'"):
            session.run(None, {"x": x, "at": integer([0, bad])})
        assert_same(session.run(None, {"x": x, "at": integer([4, -5])}), [x[[4, 0]]])


def test_a_call_that_overflows_half_precision_is_redone_once():
    model = parse(
        """
        main (float[8, 32] x) => (float[8, 32] y) {
            large = MatMul (x, up)
            y = MatMul (large, down)
        }""",
        up=floats(32, 32) * 100,
        down=floats(32, 32, seed=1) / 100,
    )
    session = compare(model, {"x": floats(8, 32)}, precision="fp16")
    assert segments(session).planned == 1
    large = {"x": floats(8, 32) * 1000}
    for _ in range(2):
        assert_same(session.run(None, large), compare(model).run(None, large), "fp16")
        assert segments(session).compiler.repairs.options.wide
        assert segments(session).planned <= 3


def test_weights_that_only_a_new_plan_cannot_halve_leave_the_other_plans_alone():
    """The plan for NaN does not fill these weights up with zeros, so they are too few for half."""
    model = parse(
        """
        main (float[2, 1, 9, 9] x) => (float[?, ?, ?, ?] y) {
            large = ConvTranspose <dilations = [1, 2], strides = [3, 2]> (x, w)
            y = AveragePool <kernel_shape = [3, 3]> (large)
        }""",
        w=floats(1, 1, 2, 2),
    )
    session, x = onnx2gpu.Session(model, precision="fp16"), floats(2, 1, 9, 9)
    (before,) = session.run(None, {"x": x})
    assert not segments(session).compiler.repairs.options.wide
    session.run(None, {"x": x * np.nan})
    assert segments(session).compiler.repairs.options.wide
    assert session.run(None, {"x": x})[0].tobytes() == before.tobytes()


def test_all_weights_that_do_not_fit_in_half_are_found_at_once(caplog):
    layers = "\n".join(f"v{i + 1} = MatMul (v{i}, w{i})" for i in range(8))
    weights = {f"w{i}": floats(32, 32, seed=i) * (1e-9 if i % 2 else 1e8) for i in range(8)}
    model = parse(f"main (float[8, 32] v0) => (float[8, 32] v8) {{ {layers} }}", **weights)
    with caplog.at_level("INFO", "onnx2gpu"):
        session = compare(model, {"v0": floats(8, 32)}, precision="fp16")
    assert len(segments(session).compiler.repairs.options.wide) == 8
    assert caplog.text.count("too narrow") == 1


def test_an_overflow_inside_a_loop_redoes_only_that_iteration():
    model = parse(
        """
        main (int64 count, float[8, 32] x) => (float[8, 32] y) {
            y = Loop (count, "", x) <body = step (int64 i, bool go, float[8, 32] old)
                    => (bool again, float[8, 32] new) {
                again = Identity (go)
                middle = MatMul (old, w)
                new = MatMul (middle, w)
            }>
        }""",
        w=floats(32, 32),
    )
    compare(model, {"count": integer(6), "x": floats(8, 32)}, precision="fp16")


def test_names_that_running_a_model_uses_are_refused():
    def relu(name):
        nodes = [helper.make_node("Relu", ["x"], [name]), helper.make_node("Relu", [name], ["y"])]
        return protos.model(nodes)

    with pytest.raises(onnx2gpu.UnsupportedError, match="NUL"):
        onnx2gpu.Session(relu("\0call"))
    text, _ = encode(load_model(relu("middle")))
    with pytest.raises(onnx2gpu.UnsupportedError, match="NUL"):
        decode(text.replace(b"middle", rb"\u0000call"), None)


@pytest.mark.parametrize("count", [12, 40, 100])
def test_many_lengths_that_both_the_host_and_a_kernel_read(count):
    parts = ", ".join(f"part{number}" for number in range(count))
    model = parse(f"""
        main (float[n] x, int64[{count}] lengths) => (float[?] part1, float[{count}] y) {{
            {parts} = Split (x, lengths)
            picked = Gather (x, lengths)
            y = Exp (picked)
        }}""")
    draws = np.random.default_rng(0).integers(1, 5, (2, count))
    compare(model, *({"x": floats(lengths.sum()), "lengths": lengths} for lengths in draws))


def test_a_dump_has_every_stage_and_keeps_names_as_text(tmp_path):
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul (x, w) }", w=floats(8, 8))
    model.graph.node[0].name = "../a\nb"
    onnx2gpu.Session(model).dump({"x": floats(5, 8)}, tmp_path)
    files = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert sorted(files) == [
        *("0-matmul.comp", "1-graph.txt", "2-rewritten.txt", "3-kernels.txt", "4-schedule.txt")
    ]
    assert "= MatMul(%2, %3): float32[~5, 8]  # '../a\\nb'" in files["1-graph.txt"]
    assert files["3-kernels.txt"].startswith("kernel 0: matmul, for nodes '../a\\nb'\n")
