"""fp16 gives the right values where half is too narrow, and stays in half where it is not."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import onnx2gpu
from onnx2gpu.codegen.source import Source
from onnx2gpu_runtime.devices.device import open_device
from onnx2gpu_runtime.vulkan.compiler import to_spirv
from tests.oracle import (
    Example,
    booleans,
    check,
    configurations,
    const,
    node,
    normal,
    onnx_runtime,
    table,
    uniform,
)
from tests.text_models import floats, segments

WIDTH = 32
UNEVEN = np.float32([1e-8, *[1] * 7] * (WIDTH // 8))
ONES = const(np.ones(WIDTH, np.float32))


def product(x, scale=1.0, seed=0):
    return node(
        "MatMul", x, const(floats(WIDTH, WIDTH, seed=seed) * np.float32(scale / WIDTH**0.5))
    )


def rows(scale=1.0):
    return normal(8, WIDTH, scale=scale)


def two_products(x):
    return product(product(x), seed=1)


def conv(x):
    return node("Conv", x, const(normal(8, 8, 3, 3, scale=0.2)))


def spelled_out_norm(x):
    deviations = node("Sub", x, node("ReduceMean", x, [-1]))
    variance = node("ReduceMean", node("Pow", deviations, 2.0), [-1])
    return node("Div", deviations, node("Sqrt", node("Add", variance, 1e-5)))


def log_mel():
    """Of a sound that is loud and then quiet."""
    sound = floats(1, 1, 512) * np.float32([1, 1e-4]).repeat(256)
    spectrum = node("Conv", sound, const(normal(16, 1, 32)), strides=[16])
    power = node("Transpose", node("Mul", spectrum, spectrum), perm=[0, 2, 1])
    return node("Log", node("MatMul", power, const(uniform(0, 1, 16, 8))))


def warped():
    pixels = np.stack([np.linspace(-1, 1, 512), np.zeros(512)], -1).astype(np.float32)
    grid = node("MatMul", const(pixels.reshape(1, 1, -1, 2)), uniform(0.5, 0.9, 2, 2))
    return node("GridSample", normal(1, 1, 1, 2000), grid)


def quiet_row():
    return floats(8, WIDTH) * np.float32([1e-9, *[1] * 7])[:, None]


def repaired(session):
    return segments(session).compiler.repairs.repaired


@table(
    {
        "angles": node("Sin", node("MatMul", uniform(0, 7000, 8, 1), const(uniform(0, 1, 1, 16)))),
        "angles-of-layers": node("Cos", product(node("Relu", product(rows())), 300)),
        "grid": warped(),
        "indices": node(
            "Gather", normal(9000), node("Cast", product(rows(), 1000), to=TensorProto.INT64)
        ),
        "logarithm": log_mel(),
        "tiny-channels-scaled-back": node("Mul", product(rows(), UNEVEN), const(1 / UNEVEN)),
        "tiny-channels-as-output": node("Div", product(rows(), UNEVEN), UNEVEN),
        "tiny-channels-into-huge-weights": product(product(rows(), UNEVEN), 1 / UNEVEN[:, None]),
        "tiny-channels-of-a-large-input": product(
            product(floats(8, WIDTH) * np.float32([1e4, 1e-3] * 16), np.float32([[1e-7], [1]] * 16))
        ),
        "tiny-weights": product(rows(), 1e-9),
        "large-weights": product(product(rows(), 1e6), 1e-6),
    }
)
def test_what_the_model_shows_to_need_float32(row):
    row.check(precision="fp16")


LONG_CHANNELS = node("Add", conv(normal(1, 8, 48, 48)), 300.0)


@configurations("fp16", slow=["no-float16"])
@table(
    {
        "large-input": two_products(rows(1e6)),
        "large-result": product(product(rows(1e3), 1e3), 1e-3),
        "tiny-input": two_products(rows(1e-8)),
        "subnormal-result": product(node("Relu", product(rows(1e-3), 1e-3))),
        "tiny-but-clipped": conv(node("Clip", conv(normal(1, 8, 7, 7, scale=1e-7)), 0.0, 6.0)),
        "large-mean": node("LayerNormalization", node("Add", product(rows()), 300.0), ONES),
        "large-mean-spelled-out": spelled_out_norm(node("Add", product(rows()), -300.0)),
        "large-mean-of-channels": node(
            "InstanceNormalization",
            node("Add", conv(normal(1, 8, 9, 9)), 300.0),
            *[const(np.ones(8, np.float32))] * 2,
        ),
        "large-mean-of-long-groups": node(
            "GroupNormalization", LONG_CHANNELS, normal(8), normal(8), num_groups=2
        ),
        "large-mean-of-long-channels": node(
            "InstanceNormalization", LONG_CHANNELS, normal(8), normal(8)
        ),
        "large-logits": node("Softmax", node("Add", product(rows()), 1000.0)),
        "large-log-logits": node("LogSoftmax", node("Add", product(rows()), 1000.0)),
        "large-logits-in-long-rows": node(
            "Softmax", node("Add", product(normal(2100, WIDTH)), 1000.0), axis=0
        ),
        "tiny-row": node("LpNormalization", two_products(quiet_row())),
    }
)
def test_what_only_the_data_shows_is_repaired(row, precision):
    session = row.check(precision=precision)
    assert repaired(session)


def shut(x):
    """Far into the tails of activations, in the whole first half of the rows."""
    return node("Add", product(x), const(np.float32([-30, 0]).repeat(32)[:, None]))


def silu(x):
    return node("Mul", x, node("Sigmoid", x))


MANY_ROWS = normal(64, WIDTH)


@table(
    {
        "relu-zeros": product(node("Relu", shut(MANY_ROWS))),
        "silu-tails": product(silu(shut(MANY_ROWS))),
        "gelu-tails": product(node("Gelu", node("Mul", shut(MANY_ROWS), 0.16))),
        "dead-channels": product(
            product(product(MANY_ROWS), np.float32([1e-9, 1, 1, 1]).repeat(8))
        ),
        "softmax-weights": product(node("Softmax", product(MANY_ROWS, 8), axis=0)),
        "padding": node(
            "LayerNormalization",
            two_products(floats(64, WIDTH) * np.float32([1, 0]).repeat(32)[:, None]),
            ONES,
        ),
    }
)
def test_ordinary_small_values_are_left_in_half(row):
    assert not segments(row.check(precision="fp16")).compiler.repairs.options.wide


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_a_deep_model_is_repaired_with_a_few_plans(scale):
    """Each failure hides the next, and each normalisation ends the trouble before it."""
    x = rows()
    for _ in range(8):
        x = node("LayerNormalization", two_products(node("Mul", x, scale)), ONES, epsilon=0.0)
    assert segments(check(x, precision="fp16")).planned <= 4


def test_a_product_with_no_binding_to_report_through_is_not_rounded(monkeypatch):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, max_bindings=4))
    x = rows(1e6)
    scores = node("MatMul", x, node("Transpose", x))
    check(node("Where", booleans(8, 8), scores, const(normal(8))), precision="fp16")


@pytest.fixture
def shaders(monkeypatch):
    """Collects the shaders that are written, in which packHalf2x16 truncates as AMD's does."""
    written, text_of = [], Source._text
    truncating = """
        uint truncating(vec2 x) {
            return packHalf2x16(uintBitsToFloat(floatBitsToUint(x) >> 13 << 13));
        }
        #define packHalf2x16 truncating
        const int THREADS"""

    def edited(*arguments):
        written.append(text_of(*arguments).replace("const int THREADS", truncating, 1))
        return written[-1]

    monkeypatch.setattr(Source, "_text", edited)
    return written


@configurations("fp16", "no-float16")
def test_stored_halves_are_rounded_to_the_nearest(precision, shaders):
    """Both products are exact, so only the store between them rounds."""
    x = (np.arange(8 * WIDTH, dtype=np.float32).reshape(8, WIDTH) + 1024) / 1024
    identity = np.eye(WIDTH, dtype=np.float32)
    example = Example(node("MatMul", node("MatMul", x, const(identity * 1.375)), const(identity)))
    (want,) = onnx_runtime(example.model, example.feeds())
    example.declare_outputs([want])
    (got,) = onnx2gpu.Session(example.model, precision=precision).run(None, example.feeds())
    assert shaders
    np.testing.assert_array_equal(got, want.astype(np.float16))


UNITS = np.where(np.arange(WIDTH) % 3, 1, 1e7).astype(np.float32)
SQUARE = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5


@configurations("fp16", "no-matrices")
@pytest.mark.parametrize("count", [1, 24])
@pytest.mark.parametrize(
    "magnify",
    [lambda x: node("MatMul", x, const(SQUARE * UNITS)), lambda x: node("Mul", x, const(UNITS))],
    ids=["weights", "factors"],
)
def test_tiny_weights_that_meet_huge_channels(magnify, count, precision):
    huge = node("Relu", magnify(product(normal(count, WIDTH))))
    check(product(node("MatMul", huge, const(SQUARE / UNITS[:, None]))), precision=precision)


@pytest.mark.parametrize("use", ["weights", "factors"])
def test_tiny_channels_of_a_hidden_layer_that_are_magnified(use):
    normalized = node("LayerNormalization", rows(), ONES)
    hidden = node("Relu", node("MatMul", normalized, const(SQUARE / UNITS)))
    if use == "weights":
        y = node("MatMul", hidden, const(SQUARE * UNITS[:, None]))
    else:
        y = node("Add", product(hidden), node("Mul", hidden, const(UNITS)))
    check(product(y), precision="fp16")


def test_huge_weights_of_a_product_that_is_in_float32_anyway():
    hidden = node("Relu", node("MatMul", product(rows()), const(SQUARE / UNITS)))
    restored = node("MatMul", hidden, const(SQUARE * UNITS[:, None]))
    check(node("Mul", restored, 1e5), precision="fp16")


def test_a_large_mean_is_seen_by_a_kernel_with_no_binding_to_spare(monkeypatch):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, max_bindings=4))
    norm = node("LayerNormalization", node("Add", product(rows()), 300.0), const(normal(WIDTH)))
    assert repaired(check(product(norm), precision="fp16"))


def test_a_device_without_float16_gets_none(shaders, monkeypatch):
    """Not even if it lists matrices."""
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, float16=False))
    check(node("Softmax", two_products(rows())), precision="fp16")
    float16_capability = np.uint32([0x20011, 9]).tobytes()
    assert shaders
    assert not any(float16_capability in to_spirv(text, (1, 5)) for text in shaders)
