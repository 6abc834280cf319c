"""Kernels that compute what they read: patches of a convolution, and small sums."""

import math
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.rules import projection, small_sums
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import (
    Example,
    case,
    check,
    configurations,
    const,
    node,
    normal,
    slow_except,
    table,
    uniform,
)
from tests.planning import pick_tiles
from tests.text_models import segments


@pytest.fixture(autouse=True)
def _always_worthwhile(monkeypatch):
    monkeypatch.setattr(patch_costs, "WORTHWHILE", math.inf)


def conv(x, channels, outputs, size=1, **attributes):
    weights = normal(outputs, channels, size, size, scale=1 / size / channels**0.5)
    return node("Conv", x, const(weights), const(normal(outputs)), **attributes)


def depthwise(x, channels, size=3, **attributes):
    return conv(x, 1, channels, size, group=channels, **{"pads": [size // 2] * 4} | attributes)


def expanded(*shape, channels=20):
    return node("Relu", conv(normal(*shape), shape[1], channels))


def pooled(x, **attributes):
    return node("MaxPool", x, **{"kernel_shape": [2, 2]} | attributes)


def channels_first(x, *shape):
    return node("Relu", node("Transpose", node("Reshape", x, list(shape)), perm=[0, 3, 1, 2]))


def excited(x, channels, hidden):
    squeezed = node("Relu", conv(node("GlobalAveragePool", x), channels, hidden))
    return node("Mul", x, node("Sigmoid", conv(squeezed, hidden, channels)))


def families(session, row):
    feeds = Example(*row.results).feeds(row.options.get("sizes", [None])[-1])
    return [dispatch.kernel for dispatch in session.profile(feeds, repeats=0).dispatches]


OPEN = [{"n": 2, "h": 9, "w": 13}, {"n": 1, "h": 30, "w": 11}, {"n": 3, "h": 1, "w": 100}]
STEM = node("Relu", conv(normal(1, 3, 21, 18), 3, 12, 3, strides=[2, 2], pads=[1] * 4))

PATCHES = {
    "depthwise": node("Tanh", depthwise(expanded(2, 9, 11, 7), 20)),
    "pooled-stem": node("MaxPool", STEM, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
}
MORE_PATCHES = {
    "open": case(depthwise(expanded("n", 8, "h", "w"), 20, strides=[2, 2]), sizes=OPEN),
    "five-taps": depthwise(expanded(1, 40, 7, 7, channels=35), 35, 5),
    "dilated": depthwise(expanded(1, 8, 12, 12), 20, dilations=[2, 1], pads=[0, 2, 3, 1]),
    "average": node("AveragePool", expanded(1, 8, 9, 10), kernel_shape=[2, 3], ceil_mode=1),
    "explicit-pad": depthwise(
        node("Pad", expanded(1, 8, 9, 9), [1, 0, 2, -1, 0, 0, 0, 1], 2.0), 20
    ),
    "huge-stride": pooled(expanded(1, 8, 6, 6), strides=[2**33] * 2),
    "huge-dilation": pooled(expanded(1, 8, 6, 6), kernel_shape=[1, 1], dilations=[2**33] * 2),
    "plain-matrix": pooled(
        channels_first(node("MatMul", normal(30, 8), normal(1, 8, 16)), 1, 5, 6, 16)
    ),
    "residuals": node(
        "Add",
        depthwise(node("Add", expanded(2, 8, 6, 5), normal(2, 20, 6, 5)), 20),
        normal(2, 20, 6, 5),
    ),
}


@configurations()
@table(PATCHES)
def test_patches_on_any_device(row, precision):
    row.check(precision=precision)


@configurations("fp32", slow=["fp16"])
@table(PATCHES | MORE_PATCHES)
def test_a_convolution_and_its_window_are_one_kernel(row, precision):
    assert families(row.check(precision=precision), row)[-1] == "patch"


@pytest.mark.parametrize("rank", slow_except([0], [0, 7, -1]))
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_patches_of_a_gpu(monkeypatch, precision, rank):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))
    pick_tiles(monkeypatch, lambda _, candidates: candidates[rank])
    check(depthwise(expanded(1, 24, 15, 16), 20), precision=precision)


@configurations("fp32", slow=["fp16"])
@pytest.mark.parametrize("channels", [3, 9, 18, 35])
def test_a_tile_wider_than_the_channels_leaves_the_next_pixel_alone(
    monkeypatch, precision, channels
):
    monkeypatch.setattr(projection, "WORTHWHILE", 0)
    x = depthwise(expanded(1, 8, 7, 7, channels=channels), channels)
    row = case(conv(x, channels, 8))
    assert families(row.check(precision=precision), row) == ["patch", "matmul"]


def codes(*shape):
    return uniform(-128, 128, *shape, dtype=np.int8)


@table(
    {
        "shifted": depthwise(node("Pad", expanded(1, 8, 5, 5), [0, 1, 0, 0, 0, -1, 0, 0]), 20),
        "integers": pooled(
            node(
                "Cast",
                node("ConvInteger", codes(1, 8, 6, 6), const(codes(16, 8, 1, 1))),
                to=TensorProto.FLOAT,
            )
        ),
        "float64": pooled(node("Cast", expanded(1, 8, 6, 6), to=TensorProto.DOUBLE)),
    }
)
def test_what_a_patch_cannot_hold_is_stored(row):
    assert families(row.check(), row) == ["matmul", "window"]


@pytest.mark.parametrize(("high", "precise"), [(6.0, False), (1e5, True)])
def test_overflow_is_found_unless_a_clip_rules_it_out(high, precise):
    x = np.full((1, 8, 5, 5), 300, np.float32)
    large = node("Conv", x, const(np.full((8, 8, 1, 1), 40, np.float32)))
    clipped = depthwise(node("Relu", large), 8)
    session = check(conv(node("Clip", clipped, -high, high), 8, 8), precision="fp16")
    assert bool(segments(session).compiler.repairs.options.wide) == precise


def test_nan_stays_within_its_windows():
    x = np.ones((2, 8, 9, 9), np.float32)
    x[0, 3, 0, 8] = x[1, 0, 4, 4] = np.nan
    check(depthwise(conv(x, 8, 20), 20))


SUMS = {
    "squeeze-and-excite": excited(expanded(1, 8, 5, 7), 20, 5),
    "plain-input": excited(normal(1, 19, 6, 6), 19, 9),
    "two-sums": node(
        "ReduceMax",
        node("Mul", node("ReduceSum", normal(7, 5), [1]), node("ReduceMean", normal(6, 9), [0])),
    ),
}


@configurations()
@table(SUMS)
def test_small_sums_need_no_dispatch(row, precision):
    kernels, capabilities = (
        families(row.check(precision=precision), row),
        open_device().capabilities,
    )
    if capabilities.subgroup_size and capabilities.max_bindings > 8:
        assert kernels.count("reduce") == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_slice_of_whole_rows_is_no_small_sum(axis):
    x = normal(4, 4)
    centred = node("Sub", x, node("ReduceSum", x, [1]))
    check(node("ReduceMax", node("Tanh", node("Slice", centred, [2], [3], [axis]))))


def test_a_long_chain_of_sums_is_cut():
    x, weights = normal(1, 8), const(normal(8, 8, scale=0.3))
    for _ in range(2 * (small_sums.MAX_LEVELS + 1)):
        x = node("Sigmoid", node("MatMul", x, weights))
    row = case(x)
    assert families(row.check(), row) == ["reduce"] * 2


def test_a_large_sum_keeps_its_dispatch():
    row = case(excited(normal(1, 16, 100, 100), 16, 4))
    assert families(row.check(), row) == ["reduce", "reduce", "elementwise"]
