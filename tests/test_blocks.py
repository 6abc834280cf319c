"""What a window takes on after its own work: sums, a normalisation or a projection."""

import math
from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.rules import gated_product, normalized_window, partial_sums, projection
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import case, check, configurations, const, node, normal, table
from tests.planning import kernels_of, pick_tiles
from tests.test_joint_kernels import OPEN, conv, depthwise, excited, expanded
from tests.text_models import segments

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _always_worthwhile(monkeypatch):
    for module in (patch_costs, gated_product, normalized_window, partial_sums, projection):
        monkeypatch.setattr(module, "WORTHWHILE", math.inf)


def patched(*shape, channels=20):
    return node("Tanh", depthwise(expanded(*shape, channels=channels), channels))


def windowed(*shape, channels=20):
    """A window on channels-last pixels, which another reader keeps apart from their product."""
    x = expanded(*shape, channels=channels)
    return node("Add", depthwise(x, channels, 5), x)


def mean(x):
    return node("GlobalAveragePool", x)


def block(x, channels=20, hidden=5):
    return conv(excited(x, channels, hidden), channels, 12)


def projected(x, channels=20, outputs=12):
    return node("Relu", conv(x, channels, outputs))


def mirrored(x, axis):
    return node("Slice", x, [-1], [-99], [axis], [-1])


def layer_norm(x, channels):
    last = node("Transpose", x, perm=[0, 2, 3, 1])
    return node("LayerNormalization", last, const(normal(channels)), const(normal(channels)))


def summary(kernel):
    """Its family, with a "+" for each sum that it has shares of, and a "<" for each before it."""
    levels = sum(x.family == "reduce" for x in kernel.producers)
    return "<" * levels + kernel.family + "+" * (len(kernel.sums.anchors) if kernel.sums else 0)


X, WIDE = patched(1, 8, 9, 11), windowed(1, 8, 9, 11)
PLANS = {
    "mean": ([mean(X)], ["patch+", "reduce"]),
    "mean-of-a-window": ([mean(WIDE)], ["matmul", "window+", "reduce"]),
    "maximum": ([node("GlobalMaxPool", X)], ["patch", "reduce"]),
    "mean-of-lines": ([node("ReduceMean", X, [3])], ["patch", "reduce"]),
    "mean-of-squares": ([X, mean(node("Mul", X, X))], ["patch", "reduce"]),
    "squeeze-and-excite": ([block(X)], ["patch++", "<<matmul"]),
    "weighed-mean": ([conv(mean(X), 20, 5)], ["patch++", "reduce"]),
    "weighed-curve": ([conv(node("Tanh", mean(X)), 20, 5)], ["patch+", "<reduce"]),
    "weighed-offset": ([conv(node("Add", mean(X), 1.0), 20, 5)], ["patch+", "<reduce"]),
    "weighed-inverse": ([conv(node("Div", 1.0, mean(X)), 20, 5)], ["patch+", "<reduce"]),
    "weighed-by-an-input": ([node("Conv", mean(X), normal(5, 20, 1, 1))], ["patch+", "<reduce"]),
    "weighed-backwards": (
        [conv(mirrored(mean(X), 1), 20, 5)],
        ["patch+", "<reduce"],
    ),
    "weighed-output": ([conv(total := mean(X), 20, 5), total], ["patch+", "reduce", "reduce"]),
    "small-image": ([mean(expanded(2, 8, 7, 7))], ["patch"]),
    "larger-image": ([mean(expanded(2, 8, 9, 9))], ["matmul", "reduce"]),
    "small-image-that-is-read": ([mean(y := expanded(2, 8, 7, 7)), y], ["matmul", "reduce"]),
    "small-image-of-squares": ([mean(node("Mul", y, y)), y], ["matmul", "reduce"]),
    "projection": ([projected(X)], ["projection"]),
    "projection-of-an-output": ([projected(X), X], ["patch", "matmul"]),
    "projection-with-a-stride": ([conv(X, 20, 12, strides=[2, 1])], ["patch", "matmul"]),
    "projection-of-mirrored-pixels": ([projected(mirrored(X, 3))], ["patch", "matmul"]),
    "projection-by-an-input": ([node("Conv", X, normal(12, 20, 1, 1))], ["patch", "matmul"]),
    "projection-before-a-window": ([depthwise(projected(X), 12)], ["patch", "patch"]),
    "layer-norm": ([layer_norm(WIDE, 20)], ["matmul", "normalized window"]),
    "softmax": ([node("Softmax", WIDE, axis=1)], ["matmul", "normalized window"]),
    "softmax-along-lines": ([node("Softmax", WIDE, axis=3)], ["matmul", "window", "reduce"]),
    "softmax-of-a-mirror": (
        [node("Softmax", node("Add", WIDE, mirrored(WIDE, 2)), axis=1)],
        ["matmul", "window", "reduce"],
    ),
    "layer-norm-of-an-output": ([layer_norm(WIDE, 20), WIDE], ["matmul", "window", "reduce"]),
}


@pytest.mark.parametrize(("results", "kernels"), PLANS.values(), ids=PLANS)
def test_the_kernels_of(results, kernels):
    assert [summary(x) for x in kernels_of(*results) if x.family != "elementwise"] == kernels


@slow
@pytest.mark.parametrize("name", [x for x in PLANS if x.startswith(("weighed", "softmax"))])
def test_the_values_of(name):
    check(*PLANS[name][0])


@configurations("fp16", slow=["fp32", "limbs", "no-subgroups", "small-limits"])
@table(
    {
        "patch": block(X),
        "window": block(WIDE),
        "layer-norm": layer_norm(WIDE, 20),
        "projection": projected(X),
    }
)
def test_on_any_device(row, precision):
    row.check(precision=precision)


@slow
@configurations("fp16")
@table(
    {
        "open-patch": case(mean(patched("n", 8, "h", "w")), sizes=OPEN),
        "open-window": case(mean(windowed("n", 8, "h", "w", channels=35)), sizes=OPEN),
        "open-block": case(
            block(patched(1, 8, "h", "w")), sizes=[{"h": 9, "w": 13}, {"h": 20, "w": 11}]
        ),
        "open-layer-norm": case(layer_norm(windowed("n", 8, "h", "w"), 20), sizes=OPEN),
        "open-projection": case(projected(patched("n", 8, "h", "w")), sizes=OPEN),
        "joined-sums": conv(node("Concat", mean(X), mean(patched(1, 8, 9, 9)), axis=1), 40, 5),
        "wide-projection": projected(patched(2, 40, 6, 7, channels=77), 77, 35),
        "residual-block": node(
            "Add", conv(depthwise(projected(y := normal(1, 9, 7, 8), 9, 36), 36), 36, 9), y
        ),
        "many-channels": block(patched(1, 8, 6, 7, channels=139), 139, 37),
        "few-channels": block(windowed(1, 8, 6, 7, channels=5), 5, 2),
        "odd-layer-norm": layer_norm(windowed(2, 8, 5, 7, channels=101), 101),
        "small-image": node("Flatten", mean(expanded(3, 8, 5, 7))),
    }
)
def test_other_shapes(row, precision):
    row.check(precision=precision)


@slow
@pytest.mark.parametrize("rank", [0, 3])
def test_the_tiles_of_a_gpu(monkeypatch, rank):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))
    pick_tiles(monkeypatch, lambda _, candidates: candidates[min(rank, len(candidates) - 1)])
    results = (
        block(patched(1, 8, 9, 11)),
        mean(windowed(2, 8, 9, 11)),
        layer_norm(WIDE, 20),
        projected(patched(1, 24, 9, 11, channels=72), 72, 24),
    )
    check(*results, precision="fp16")


def test_nan_stays_in_its_image_and_channel():
    x = np.ones((2, 20, 9, 9), np.float32)
    x[1, 3, 8, 8] = np.nan
    last = node("Transpose", x.transpose(0, 2, 3, 1).copy(), perm=[0, 3, 1, 2])
    assert [summary(k) for k in kernels_of(mean(depthwise(last, 20)))] == ["window+", "reduce"]
    check(mean(depthwise(last, 20)))


@slow
def test_a_layer_norm_of_rounded_pixels_far_from_zero_is_done_again():
    far = node("Add", expanded(1, 8, 6, 6), 300.0)
    smooth = node("Add", node("AveragePool", far, kernel_shape=[1, 3], pads=[0, 1, 0, 1]), far)
    session = check(layer_norm(smooth, 20), precision="fp16")
    assert segments(session).compiler.repairs.options.wide
