"""Plans on disk: a second session compiles nothing, and a wrong entry costs only time."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import onnx2gpu
from onnx2gpu.execution import store
from onnx2gpu.execution.segment_compiler import SegmentCompiler
from onnx2gpu_runtime.devices.device import open_device
from tests.processes import python
from tests.text_models import assert_same, compare, floats, integer, parse, segments

LAYERS = """
    main (float[n, 96] x) => (float[n, 96] y) {
        hidden = MatMul (x, up)
        y = MatMul (hidden, down)
    }"""
UP, DOWN, FEED = floats(96, 96), floats(96, 96, seed=1) / 100, {"x": floats(8, 96)}
MODEL = parse(LAYERS, up=UP, down=DOWN)
LOOP = parse(
    """
    main (int64 count, float[1, 96] x) => (float[1, 96] y) {
        scaled = Mul (w, half)
        y = Loop (count, , x) <body = step (int64 i, bool go, float[1, 96] old)
                => (bool more, float[1, 96] new) {
            more = Identity (go)
            new = MatMul (old, scaled)
        }>
    }""",
    w=DOWN,
    half=np.float32(0.5),
)


@pytest.fixture
def traces(stored_plans, monkeypatch):
    """The sites that have been traced."""
    sites, trace = [], SegmentCompiler._trace
    monkeypatch.setattr(SegmentCompiler, "_trace", lambda *a: sites.append(a[1]) or trace(*a))
    return sites


def bits(model, *feeds, **options):
    session = onnx2gpu.Session(model, **options)
    return [session.run(None, feed)[0].tobytes() for feed in feeds]


@pytest.mark.parametrize(
    ("model", "feeds", "precision"),
    [
        (MODEL, [FEED, {"x": floats(90, 96)}], None),
        (MODEL, [FEED, {"x": FEED["x"] * 1e4}, FEED], "fp16"),
        (parse(LAYERS, up=UP * 1e9, down=DOWN / 1e9), [FEED], "fp16"),
        (LOOP, [{"count": integer(3), "x": floats(1, 96)}], None),
    ],
    ids=["sizes", "repaired", "unfit-weights", "loop"],
)
def test_a_second_session_traces_nothing_and_gives_the_same_bits(traces, model, feeds, precision):
    first = bits(model, *feeds, precision=precision)
    assert traces
    traces.clear()
    assert bits(model, *feeds, precision=precision) == first
    assert not traces


def test_a_stored_plan_serves_other_sizes(traces):
    compare(MODEL, FEED)
    compare(MODEL, {"x": floats(11, 96)})
    assert len(traces) == 1


def test_a_second_process_does_not_even_import_the_compiler(stored_plans, tmp_path):
    path = onnx2gpu.convert(MODEL, tmp_path / "model.bin")
    script = f"""
        import sys, numpy, onnx2gpu
        onnx2gpu.Session({str(path)!r}).run(None, {{"x": numpy.ones((8, 96), "f4")}})
        print("onnx2gpu.compiler" in sys.modules)
    """
    assert [python(script), python(script)] == ["True\n", "False\n"]


def test_one_other_weight_is_another_model(traces):
    changed = UP.copy()
    changed[50, 7] += 1
    compare(MODEL, FEED)
    compare(parse(LAYERS, up=changed, down=DOWN), FEED)
    assert len(traces) == 2


def test_another_device_or_precision_is_another_plan(traces, monkeypatch):
    compare(MODEL, FEED)
    compare(MODEL, FEED, precision="fp16")
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, max_threads=128))
    compare(MODEL, FEED)
    assert len(traces) == 3


def test_an_edited_template_is_another_product(traces, monkeypatch, tmp_path):
    template = tmp_path / "product" / "mma" / "fma.glsl"
    template.parent.mkdir(parents=True)
    monkeypatch.setattr(store, "files", lambda _: tmp_path / "product")
    monkeypatch.setattr(store, "source_digest", store.source_digest.__wrapped__)
    for text in "one", "one", "two":
        template.write_text(text)
        compare(MODEL, FEED)
    assert len(traces) == 2


@pytest.mark.parametrize("damaged", [0, 1])
@pytest.mark.parametrize("damage", ["truncated", "swapped"])
def test_a_damaged_file_is_made_again(traces, stored_plans, damaged, damage):
    compare(MODEL, FEED)
    paths = sorted(path for path in stored_plans.rglob("*") if path.is_file())
    own, other = (paths[number].read_bytes() for number in (damaged, 1 - damaged))
    paths[damaged].write_bytes(own[:-9] if damage == "truncated" else other)
    compare(MODEL, FEED)
    compare(MODEL, FEED)
    assert len(traces) == 2


def test_each_compile_is_logged_with_its_reason(caplog):
    with caplog.at_level("INFO", "onnx2gpu"):
        compare(MODEL, FEED, {"x": floats(9, 96)}, {"x": floats(90, 96)})
    first, second = (x.getMessage() for x in caplog.records if x.msg.startswith("Compiled"))
    assert " s, for a first run" in first and "'x' [8, 96]" in first
    assert "no plan serves" in second and "'x' [90, 96]" in second


def test_a_call_that_has_a_plan_does_not_wait_for_a_compile(monkeypatch):
    session, trace = compare(MODEL, FEED), SegmentCompiler._trace
    compiling, done, waited = threading.Event(), threading.Event(), []

    def held_up(*arguments):
        compiling.set()
        waited.append(done.wait(30))
        return trace(*arguments)

    monkeypatch.setattr(SegmentCompiler, "_trace", held_up)
    other = threading.Thread(target=session.run, args=(None, {"x": floats(90, 96)}))
    other.start()
    compiling.wait()
    new_shape = floats(9, 96)
    assert_same(session.run(["y"], {"x": new_shape}), [new_shape @ UP @ DOWN])
    done.set()
    other.join()
    assert waited == [True]


def test_a_repair_leaves_unrelated_plans():
    text = """
        main (float[8, 96] a, float[8, 96] b) => (float[8, 96] y, float[8, 96] z) {
            large = MatMul (a, up)
            y = MatMul (large, down)
            z = MatMul (b, down)
        }"""
    session = onnx2gpu.Session(parse(text, up=UP, down=DOWN), precision="fp16")
    feed = {"a": FEED["x"] * 1e4, "b": FEED["x"]}
    session.run(["z"], feed)
    (unrelated,) = segments(session).kept()
    assert_same(session.run(["y"], feed), [feed["a"] @ UP @ DOWN], "fp16")
    assert segments(session).compiler.repairs.options.wide
    assert unrelated in segments(session).kept()
