"""A large batch goes through its first layers in slices, while the next slice is uploaded."""

from dataclasses import replace

import numpy as np
import pytest

import onnx2gpu
from models import zoo_graphs
from onnx2gpu.execution import executor
from onnx2gpu.graph.rewrites.slices import itemised
from onnx2gpu.planner import overlap
from onnx2gpu_runtime import threads
from onnx2gpu_runtime.vulkan import commands
from tests.oracle import check, const, node, normal, onnx_runtime
from tests.planning import DEVICES, LARGE, compiled, model_of, traced
from tests.text_models import assert_same, compare, floats, parse, segments

X = normal(4, 4, 6)
MIXING = {
    "sum": node("ReduceSum", X, [0]),
    "softmax": node("Softmax", X, axis=0),
    "running sum": node("CumSum", X, 0),
    "reversed": node("Slice", X, [3], [-5], [0], [-1]),
    "rolled": node("Pad", X, [1, 0, 0, -1, 0, 0]),
    "gathered": node("Gather", X, [1, 0, 3, 2]),
    "doubled": node("Concat", X, X, axis=0),
    "tiled": node("Tile", X, [2, 1, 1]),
    "interleaved": node("Reshape", node("Transpose", X, perm=[1, 0, 2]), [16, 6]),
    "straddling": node("Reshape", X, [6, 16]),
    "crossed": node("Add", X, node("Transpose", X, perm=[1, 0, 2])),
    "pairs": node("MatMul", rows := node("Flatten", X), node("Transpose", rows)),
    "contracted": node("MatMul", node("Transpose", X, perm=[1, 2, 0]), const(normal(4, 4))),
    "pooled": node("MaxPool", node("Transpose", X, perm=[1, 2, 0]), kernel_shape=[2]),
}
SEPARATE = {
    "softmax": (node("Softmax", X, axis=1), 0),
    "merged": (node("Reshape", X, [8, 12]), 0),
    "moved": (node("Transpose", X, perm=[1, 2, 0]), 2),
    "gathered": (node("Gather", X, [1, 0], axis=1), 0),
    "token": (node("Concat", const(normal(4, 1, 6)), X, axis=1), 0),
    "scores": (node("MatMul", X, node("Transpose", X, perm=[0, 2, 1])), 0),
    "convolution": (node("Conv", X, const(normal(8, 2, 3)), group=2, pads=[1, 1]), 0),
}
NETWORK = """g (float[n, 3, 8, 8] x, float[n, 1, 1, 1] gain) => (float[n, 8, 4, 4] y) {
    scaled = Mul(x, gain)
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(scaled, first)
    b = Relu(a)
    c = Conv(b, second)
    d = Add(c, b)
    y = Softmax<axis = 0>(d)
}"""


def network(text=NETWORK):
    return parse(text, first=floats(8, 3, 3, 3) / 5, second=floats(8, 8, 1, 1) / 3)


def feed(items, seed=0):
    return {"x": floats(items, 3, 8, 8, seed=seed), "gain": floats(items, 1, 1, 1, seed=seed)}


def slice_counts(session):
    return [len(variant.plan.slices) for variant in segments(session).kept()]


def axis_of(result):
    (batch,), (output,) = traced(model_of(result))
    return itemised([output], batch).get(output)


@pytest.fixture
def small_batches(monkeypatch):
    """Any batch gets as many slices as it can up to four, for as long as it can."""
    monkeypatch.setattr(executor, "LEAST_BATCH_BYTES", 0)
    monkeypatch.setattr(overlap, "COUNTS", (2, 4))
    monkeypatch.setattr(overlap, "choose", lambda cuts, _: cuts[-1] if cuts else None)


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_items_is_not_sliced(name):
    assert axis_of(MIXING[name]) is None


@pytest.mark.parametrize("name", SEPARATE)
def test_items_are_followed(name):
    result, axis = SEPARATE[name]
    assert axis_of(result) == axis


@pytest.mark.slow
@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("name", SEPARATE)
def test_slices_give_the_results_of_the_whole(name):
    result, axis = SEPARATE[name]
    rows = node("Flatten", node("Transpose", result, perm=[2, 0, 1]) if axis else result)
    product = node("MatMul", node("Reshape", rows, [4, -1, 2]), const(normal(2, 5)))
    session = check(node("Relu", product))
    assert slice_counts(session) == [4]


@pytest.mark.usefixtures("small_batches")
def test_the_moments_of_a_slice_are_no_input():
    gains = [const(normal(12))] * 2
    y = node("GroupNormalization", normal(2, 12, 28, 28), *gains, num_groups=2)
    session = check(node("Relu", node("Conv", y, const(normal(8, 12, 1, 1)))))
    assert slice_counts(session) == [2]


@pytest.mark.usefixtures("small_batches")
def test_an_open_batch_has_uneven_slices(either_device):
    session = compare(network(), *(feed(items, seed=items) for items in (5, 4, 7, 15)))
    assert slice_counts(session) == [4]
    assert session.profile(feed(7), repeats=0).submissions == 4


@pytest.mark.slow
@pytest.mark.usefixtures("small_batches")
def test_streams_and_device_arrays_are_not_sliced():
    session, inputs = onnx2gpu.Session(network()), feed(6)
    (streamed,) = session.stream([inputs])
    uploaded = session.run(None, {name: session.upload(name, x) for name, x in inputs.items()})
    assert slice_counts(session) == [0]
    for got in streamed, uploaded, session.run(None, inputs):
        assert_same(got, onnx_runtime(network(), inputs))
    assert slice_counts(session) == [0, 4]


@pytest.mark.slow
@pytest.mark.usefixtures("small_batches")
def test_an_overflow_in_one_slice_is_repaired():
    text = NETWORK.replace("Softmax<axis = 0>", "Neg")
    inputs = feed(4)
    inputs["x"][1] *= 1e6
    session = compare(network(text), feed(4), inputs, precision="fp16")
    assert segments(session).compiler.repairs.repaired and slice_counts(session) == [4]


@pytest.mark.usefixtures("small_batches")
def test_ctrl_c_between_slices(own_device, monkeypatch):
    def submit_once(stream, *arguments):
        submit(stream, *arguments)
        raise KeyboardInterrupt

    session, submit = compare(network(), feed(5)), commands.Stream.submit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commands.Stream, "submit", submit_once)
        session.run(None, feed(5, seed=1))
    assert own_device.context.unsettled
    assert_same(session.run(None, feed(5, seed=2)), onnx_runtime(network(), feed(5, seed=2)))


def test_each_copy_is_whole_when_it_is_announced():
    sources = np.arange(1, 1 + (4 << 20), dtype=np.int32).reshape(4, -1)
    targets, seen = np.zeros_like(sources), []

    def copied(count):
        seen.append((count, np.array_equal(targets[:count], sources[:count])))

    threads.copy_in_turn(list(zip(targets, sources, strict=True)), copied)
    assert seen == [(1, True), (2, True), (3, True), (4, True)]


def planned(spec, may_slice=True, software=False):
    options = replace(DEVICES["large-fp16"], capabilities=replace(LARGE, software=software))
    return compiled(zoo_graphs.load(spec, None), options, may_slice)[0].executable.plan


@pytest.mark.slow
def test_the_estimates_decide():
    assert planned("resnet50:32").slices
    assert not planned("resnet50:2").slices
    assert not planned("resnet50:32", software=True).slices


@pytest.mark.slow
def test_slices_share_weights_and_shaders():
    def weight_bytes(plan):
        return sum({x.weight.key: x.weight.nbytes for x in plan.buffers if x.weight}.values())

    sliced, whole = planned("mobilenet_v2:32"), planned("mobilenet_v2:32", may_slice=False)
    assert weight_bytes(sliced) == weight_bytes(whole)
    stems = [x.shader for x in sliced.dispatches if x.nodes == sliced.dispatches[0].nodes]
    assert len(stems) == len(sliced.slices) > 1 and len(set(stems)) == 1
