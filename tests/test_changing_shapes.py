"""New shapes reuse plans, pipelines and weights, and what is kept for them is bounded."""

import gc
import itertools

import pytest

from onnx2gpu.execution import segment_cache, variant
from onnx2gpu_runtime.devices.device import open_device
from onnx2gpu_runtime.running import workspace
from onnx2gpu_runtime.vulkan.pipelines import Pipelines
from tests.oracle import configurations, onnx_runtime
from tests.text_models import assert_same, compare, floats, integer, parse, segments

RECOGNISER = parse(
    """
    main (float[batch, 3, 4, width] x) => (float[?, ?, 48] y) {
        features = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, filters)
        active = Relu (features)
        columns = Transpose <perm = [0, 3, 1, 2]> (active)
        head = Shape <end = 2> (columns)
        rest = Constant <value = int64[1] {-1}> ()
        shape = Concat <axis = 0> (head, rest)
        rows = Reshape (columns, shape)
        scores = MatMul (rows, classes)
        y = Softmax (scores)
    }""",
    filters=floats(64, 3, 3, 3) / 8,
    classes=floats(128, 48) / 8,
)


def image(batch, width):
    return {"x": floats(batch, 3, 4, width)}


@pytest.fixture
def built(monkeypatch):
    """The shaders that pipelines are built for."""
    shaders, build = [], Pipelines._build
    monkeypatch.setattr(Pipelines, "_build", lambda p, s: shaders.append(s) or build(p, s))
    return shaders


@configurations("fp32", "fp16")
def test_new_shapes_need_no_plan_and_no_pipeline(precision, built):
    warm_up = [image(batch, width) for batch in (1, 2, 5) for width in (20, 41, 90)]
    session = compare(RECOGNISER, *warm_up, precision=precision)
    planned = segments(session).planned
    built.clear()
    for batch, width in itertools.product((1, 2, 3, 4), range(21, 90, 7)):
        feed = image(batch, width)
        assert_same(session.run(None, feed), onnx_runtime(RECOGNISER, feed), precision)
    assert (segments(session).planned, built) == (planned, [])


def test_a_repeated_shape_is_not_recorded_again():
    feeds = [image(2, width) for width in (30, 25, 20)]
    session = compare(RECOGNISER, *feeds)
    (runner,) = session._executor._idle
    recorded = runner.workspace.recorded
    for feed in feeds:
        session.run(None, feed)
    assert runner.workspace.recorded == recorded


@configurations("fp32", slow=["fp16"])
def test_all_plans_share_one_copy_of_the_weights(precision):
    session = compare(RECOGNISER, image(1, 2), precision=precision)
    cache = segments(session)
    uploaded = cache.compiler.weights.nbytes
    for feed in image(2, 9), image(1, 300), image(6, 400):
        session.run(None, feed)
    assert cache.planned >= 4
    assert cache.compiler.weights.nbytes == uploaded


def test_memory_levels_off_over_many_shapes(monkeypatch):
    monkeypatch.setattr(variant, "MAX_SHAPES", 8)
    monkeypatch.setattr(workspace, "MAX_RECORDINGS", 8)
    session, device = compare(RECOGNISER, image(1, 250)), open_device()

    def footprint_after(widths):
        for width in widths:
            session.run(None, image(1, width))
        gc.collect()
        return device.allocated_bytes, len(gc.get_objects())

    device_bytes, objects = footprint_after(range(70, 100))
    later_bytes, later_objects = footprint_after(range(100, 250))
    assert later_bytes <= device_bytes
    assert later_objects - objects < 50
    assert [len(item.known) for item in segments(session).kept()] == [8]


def test_values_that_each_need_a_plan_keep_only_so_many(monkeypatch):
    monkeypatch.setattr(segment_cache, "MAX_VARIANTS", 2)
    model = parse("""
        main (float[2, 3, 4, 5] x, int64[1] axes) => (float[?, ?, ?, ?] y) {
            y = ReduceSum (x, axes)
        }""")
    feeds = [{"x": floats(2, 3, 4, 5), "axes": integer([axis])} for axis in (0, 1, 2, 3, 0)]
    cache = segments(compare(model, *feeds))
    assert (cache.planned, len(cache.kept())) == (5, 2)


def test_axes_with_one_name_need_not_be_equal():
    model = parse("main (float[n, n] a, float[n] b) => (float[?, ?] y) { y = Add (a, b) }")
    shapes = [(4, 4, 4), (5, 4, 4), (4, 4, 1), (4, 1, 5), (5, 5, 5)]
    compare(model, *({"a": floats(i, j), "b": floats(k)} for i, j, k in shapes))
