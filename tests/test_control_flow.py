"""If, Loop and Scan: their results, and how little planning and copying they need."""

import signal

import numpy as np
import pytest

import onnx2gpu
from onnx2gpu.execution import control
from onnx2gpu.importer.registry import CONTROL_OPERATORS
from onnx2gpu_runtime.memory.arrays import DeviceArray
from onnx2gpu_runtime.plan import Role
from onnx2gpu_runtime.running.workspace import Workspace
from tests.oracle import configurations
from tests.text_models import compare, floats, integer, parse, segments

RECURRENCE = """
main (int64 count, float[steps, width] x, float[width] start) => (float[?] last, float[?, ?] all) {
    last, all = Loop (count, "", start) <body = step (int64 i, bool go, float[?] state)
            => (bool again, float[?] next, float[?] kept) {
        again = Identity (go)
        row = Gather (x, i)
        sum = Add (state, row)
        next = Tanh (sum)
        kept = Neg (next)
    }>
}"""
GROWING = """
main (int64 count, float[1, 80] row) => (float[?, 80] rows, int64 counted) {
    none = Constant <value = float[0, 80] {}> ()
    zero = Constant <value = int64 {0}> ()
    rows, counted = Loop (count, "", none, zero) <body = step (int64 i, bool go, float[?, 80] old,
            int64 n) => (bool again, float[?, 80] new, int64 m) {
        again = Constant <value = bool {1}> ()
        one = Constant <value = int64 {1}> ()
        m = Add (n, one)
        joined = Concat <axis = 0> (old, row)
        new = Sin (joined)
    }>
}"""
DATA_BRANCH = """
main (float[n] x) => (float[?] y) {
    sum = ReduceSum <keepdims = 0> (x)
    zero = Constant <value = float {0}> ()
    positive = Greater (sum, zero)
    chosen = If (positive) <
        then_branch = twice () => (float[?] a) { a = Concat <axis = 0> (x, x) },
        else_branch = once () => (float[?] b) { b = Mul (x, sum) }>
    y = Abs (chosen)
}"""


def recurrence_feed(count, width):
    return {"count": integer(count), "x": floats(max(count, 1), width), "start": floats(width)}


@configurations("fp32", "fp16", "small-limits")
def test_loop_with_state_and_scan_output(precision):
    feeds = [recurrence_feed(*sizes) for sizes in [(4, 3), (1, 3), (5, 100), (3, 7), (0, 3)]]
    compare(parse(RECURRENCE), *feeds, precision=precision)


def test_no_iterations_give_the_declared_type_and_lengths(tmp_path):
    model = parse("""
        main (int64 count, bool go, float[2] x) => (float[2] y, int32[?, 2] all) {
            y, all = Loop (count, go, x) <body = step (int64 i, bool c, float[2] old)
                    => (bool again, float[2] new, int32[2] kept) {
                again = Identity (c)
                new = Exp (old)
                kept = Cast <to = 6> (new)
            }>
        }""")
    limits = [(0, True), (-3, True), (5, False), (2, True)]
    feeds = [{"count": integer(n), "go": np.array(go), "x": floats(2)} for n, go in limits]
    compare(model, *feeds)
    onnx2gpu.convert(model, tmp_path / "model.bin", precision="fp16")
    y, stacked = onnx2gpu.Session(tmp_path / "model.bin").run(None, feeds[0])
    assert (stacked.shape, stacked.dtype) == ((0, 2), np.int32)
    assert not np.shares_memory(y, feeds[0]["x"])


def test_loop_ends_on_a_condition_from_the_device():
    model = parse("""
        main (float[n] x) => (float[?] y, int64[?] steps) {
            go = Constant <value = bool {1}> ()
            y, steps = Loop ("", go, x) <body = step (int64 i, bool c, float[?] old)
                    => (bool again, float[?] new, int64 kept) {
                half = Constant <value = float {0.5}> ()
                new = Mul (old, half)
                top = ReduceMax <keepdims = 0> (new)
                again = Greater (top, half)
                kept = Identity (i)
            }>
        }""")
    compare(model, {"x": floats(200) * 1000}, {"x": floats(3)})


def test_a_loop_without_a_condition_of_its_own_still_breaks():
    model = parse("""
        main (int64 count, float[2] x) => (float[2] y) {
            y = Loop (count, "", x) <body = step (int64 i, bool go, float[2] old)
                    => (bool again, float[2] new) {
                last = Constant <value = int64 {2}> ()
                again = Less (i, last)
                new = Add (old, old)
            }>
        }""")
    compare(model, {"count": integer(9), "x": floats(2)})


def test_weights_dequantised_outside_a_loop_stay_in_8_bits():
    quantised = (floats(256, 256) * 20).astype(np.int8)
    model = parse(
        """
        main (int64 count, float[1, 256] x) => (float[1, 256] y) {
            w = DequantizeLinear (quantised, scale)
            y = Loop (count, "", x) <body = step (int64 i, bool go, float[1, 256] old)
                    => (bool again, float[1, 256] new) {
                again = Identity (go)
                new = MatMul (old, w)
            }>
        }""",
        quantised=quantised,
        scale=np.float32(0.003),
    )
    session = compare(model, {"count": integer(4), "x": floats(1, 256)})
    assert quantised.nbytes <= segments(session).compiler.weights.nbytes < 2 * quantised.nbytes


def test_planning_does_not_grow_with_the_iterations():
    session = compare(parse(RECURRENCE), recurrence_feed(200, 70))
    assert segments(session).planned <= 2


def test_planning_does_not_grow_with_the_state():
    feeds = [{"count": integer(count), "row": floats(1, 80)} for count in (20, 1100)]
    session = compare(parse(GROWING), feeds[0])
    planned = segments(session).planned
    rows, counted = session.run(None, feeds[1])
    assert (rows.shape, counted) == ((1100, 80), 1100)
    assert segments(session).planned == planned <= 6


def test_state_that_starts_tiny_stays_on_the_device_as_it_grows():
    model = parse(GROWING.replace("80", "1"))
    kept = segments(compare(model, {"count": integer(100), "row": floats(1, 1)})).kept()
    assert any(buffer.role is Role.DEVICE_OUTPUT for x in kept for buffer in x.plan.buffers)


def test_a_slice_at_the_iteration_number_needs_no_plan_of_its_own():
    model = parse("""
        main (int64 count, float[n] x) => (float[?] sums) {
            sums = Loop (count, "") <body = step (int64 i, bool c) => (bool again, float sum) {
                again = Identity (c)
                zero = Constant <value = int64[1] {0}> ()
                end = Unsqueeze (i, zero)
                head = Slice (x, zero, end)
                sum = ReduceSum <keepdims = 0> (head)
            }>
        }""")
    session = compare(model, {"count": integer(150), "x": floats(150)})
    assert segments(session).planned <= 6


def test_tensors_stay_on_the_device_between_iterations(monkeypatch):
    crossed, run, numpy = [], Workspace.run, DeviceArray.numpy

    def counted_run(workspace, program, extents, inputs, *rest):
        outputs = run(workspace, program, extents, inputs, *rest)
        crossed.extend(x.size for x in [*inputs, *outputs] if isinstance(x, np.ndarray))
        return outputs

    monkeypatch.setattr(Workspace, "run", counted_run)
    monkeypatch.setattr(DeviceArray, "numpy", lambda x: crossed.append(x.size) or numpy(x))
    compare(parse(RECURRENCE), recurrence_feed(30, 100))
    assert [size for size in crossed if size > 1] == [100, 3000]


def test_ctrl_c_interrupts_an_endless_loop(monkeypatch):
    session, run, runs = onnx2gpu.Session(parse(GROWING)), Workspace.run, []

    def interrupted_run(*arguments):
        runs.append(None)
        if len(runs) == 10:
            signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    monkeypatch.setattr(Workspace, "run", interrupted_run)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"count": integer(2**63 - 1), "row": floats(1, 80)})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert session.run(None, {"count": integer(3), "row": floats(1, 80)})[1] == 3


def test_scan_outputs_that_change_shape_are_refused():
    model = parse("""
        main (int64 count) => (int64[?, ?] y) {
            y = Loop (count, "") <body = step (int64 i, bool c) => (bool again, int64[?] kept) {
                again = Identity (c)
                one = Constant <value = int64 {1}> ()
                kept = Range (one, i, one)
            }>
        }""")
    with pytest.raises(onnx2gpu.ModelError, match=r"Loop.*cannot join \[0\] and \[1\]"):
        onnx2gpu.Session(model).run(None, {"count": integer(4)})


def test_if_on_data():
    signs = [1, -1, 1, -1]
    feeds = [{"x": sign * abs(floats(n, seed=sign + 1))} for n in (3, 100) for sign in signs]
    compare(parse(DATA_BRANCH), *feeds)


def test_data_that_cannot_decide_a_branch_on_the_host_is_not_pinned():
    session = compare(parse(DATA_BRANCH), {"x": floats(3)})
    assert not any("x" in segment.signature.pinned for segment in segments(session).kept())


def test_if_on_a_shape_is_inlined():
    model = parse("""
        main (float[n] x) => (float[?] y) {
            size = Size (x)
            limit = Constant <value = int64 {5}> ()
            short = Less (size, limit)
            chosen = If (short) <
                then_branch = one () => (float[?] a) { a = Exp (x) },
                else_branch = other () => (float[?] b) { b = Neg (x) }>
            y = Add (chosen, x)
        }""")
    session = compare(model, *({"x": floats(n)} for n in (4, 5, 6, 4)))
    assert [len(item.plan.dispatches) for item in segments(session).kept()] == [1, 1]


def test_nested_bodies_use_the_values_around_them():
    model = parse(
        """
        main (int64 count, float[n, 70] x) => (float[?, ?] y) {
            scale = Cos (w)
            y = Loop (count, "", x) <body = outer (int64 i, bool c, float[?, ?] old)
                    => (bool again, float[?, ?] new) {
                again = Identity (c)
                two = Constant <value = int64 {2}> ()
                remainder = Mod (i, two)
                odd = Cast <to = 9> (remainder)
                mixed = If (odd) <
                    then_branch = looping () => (float[?, ?] a) {
                        a = Loop (i, "", old) <body = inner (int64 j, bool d, float[?, ?] p)
                                => (bool more, float[?, ?] q) {
                            more = Identity (d)
                            scaled = Mul (p, scale)
                            q = Add (scaled, x)
                        }>
                    },
                    else_branch = scanning () => (float[?, ?] b) {
                        total, b = Scan <num_scan_inputs = 1, body = sums (float[70] s, float[70] r)
                                => (float[70] t, float[70] u) {
                            t = Add (s, r)
                            u = Sin (t)
                        }> (w, old)
                    }>
                new = Sub (mixed, old)
            }>
        }""",
        w=floats(70),
    )
    compare(model, *({"count": integer(n), "x": floats(rows, 70)} for n, rows in [(6, 3), (3, 1)]))


@pytest.mark.parametrize("width", [2, 40])
def test_scan_along_other_axes_and_backwards(width):
    model = parse(
        """
        main (float[3, w] start, float[3, 5, w] x) => (float[?, ?] last, float[?, ?, ?] a,
                float[?, ?, ?] b) {
            last, a, b = Scan <
                num_scan_inputs = 2, scan_input_axes = [-2, 0], scan_input_directions = [1, 0],
                scan_output_axes = [-1, 1], scan_output_directions = [0, 1],
                body = step (float[3, w] old, float[3, w] row, float gain)
                        => (float[3, w] new, float[3, w] p, float[3, w] q) {
                    p = Mul (row, gain)
                    new = Add (old, p)
                    q = Identity (old)
                }> (start, x, gains)
        }""",
        gains=floats(5),
    )
    compare(model, {"start": floats(3, width), "x": floats(3, 5, width)})


def test_scan_of_opset_8_pads_short_sequences():
    model = parse(
        """
        main (int64[2] lengths, float[2, 70] start, float[2, 4, 70] x)
                => (float[2, 70] last, float[2, 4, 70] all) {
            last, all = Scan <num_scan_inputs = 1, directions = [1],
                body = step (float[70] old, float[70] row) => (float[70] new, float[70] kept) {
                    new = Add (old, row)
                    kept = Neg (new)
                }> (lengths, start, x)
        }""",
        opset=8,
    )
    compare(model, {"lengths": integer([2, 4]), "start": floats(2, 70), "x": floats(2, 4, 70)})


def test_scan_of_nothing_and_of_unequal_lengths():
    session = onnx2gpu.Session(
        parse("""
        main (float[n, 2] a, float[m, 2] b) => (float[?, 2] y) {
            y = Scan <num_scan_inputs = 2, body = step (float[2] p, float[2] q) => (float[2] r) {
                r = Add (p, q)
            }> (a, b)
        }""")
    )
    assert session.run(None, {"a": floats(0, 2), "b": floats(0, 2)})[0].shape == (0, 2)
    with pytest.raises(onnx2gpu.Error, match=r"different lengths \[3, 4\]"):
        session.run(None, {"a": floats(3, 2), "b": floats(4, 2)})


def test_every_operator_that_the_importer_leaves_to_the_host_is_run():
    assert control.FUNCTIONS.keys() == CONTROL_OPERATORS


@pytest.mark.parametrize("declared", ["", "[1]"])
@pytest.mark.parametrize("given", ["go", '""'])
def test_the_counter_and_the_condition_have_the_rank_that_the_body_declares(declared, given):
    model = parse(f"""
        main (int64 count, bool{declared} go, float[4, 3] x) => (float[] rows, bool[] flags) {{
            rows, flags = Loop (count, {given}) <body = step (int64{declared} i, bool{declared} c)
                    => (bool{declared} again, float[] row, bool{declared} flag) {{
                again = Identity (c)
                row = Gather (x, i)
                flag = Not (c)
            }}>
        }}""")
    compare(
        model,
        {"count": integer(3), "go": np.ones([1] if declared else [], bool), "x": floats(4, 3)},
    )
