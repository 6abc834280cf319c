"""Products of 8-bit codes, on integer matrices and without them."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.planner.mma import integers
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.devices import features
from onnx2gpu_runtime.devices.device import open_device
from tests.operators.test_quantization import I8, U8, codes, contrib
from tests.oracle import (
    case,
    check,
    configurations,
    const,
    node,
    normal,
    reference,
    table,
    uniform,
)
from tests.planning import LARGE, compiled, kernels_of, model_of, pick_tiles


def exact(*results, **options):
    """ONNX Runtime's sums of uint8 times int8 saturate on some processors."""
    return case(*results, oracle=reference, **options)


def zero(*shape, dtype=U8):
    return const(codes(*shape, dtype=dtype))


def weights(*shape, dtype=I8):
    return const(codes(*shape, dtype=dtype))


def decoded(x, zero_point=None, scale=1 / 64, **attributes):
    """By powers of two, so that the oracle's float sums are exact too."""
    return node("DequantizeLinear", x, scale, zero_point, **attributes)


def by_channel(x, axis, zero_point=None):
    scales = np.float32(2) ** -(7 + np.arange(x.values.shape[axis], dtype=np.float32) % 3)
    return decoded(x, zero_point, const(scales), axis=axis)


def rounded(x, scale, zero_point):
    zero_point = const(zero_point)
    return decoded(node("QuantizeLinear", x, scale, zero_point), zero_point, scale)


def conv(x, *shape, **attributes):
    bias = const(uniform(-3, 3, shape[0], dtype=np.int32))
    filters = by_channel(weights(*shape), 0)
    return node("Conv", x, filters, node("Cast", bias, to=1), **attributes)


def residual_block(batch=1, side=6):
    x = rounded(
        conv(rounded(normal(batch, 3, side, side), 1 / 32, I8(3)), 64, 3, 3, 3), 1 / 8, I8(-9)
    )
    x = rounded(node("MaxPool", x, kernel_shape=[2, 2], pads=[1, 1, 0, 0]), 1 / 8, I8(-9))
    y = rounded(node("Relu", conv(x, 64, 64, 3, 3, pads=[1] * 4)), 1.0, U8(0))
    y, shortcut = (rounded(conv(z, 128, 64, 1, 1), 4.0, I8(5)) for z in (y, x))
    return node("QuantizeLinear", node("Relu", node("Add", y, shortcut)), 6.0, const(U8(2)))


def dynamic(x, depth, columns):
    quantized = node("DynamicQuantizeLinear", x, outputs=3)
    sums = node("MatMulInteger", quantized[0], weights(depth, columns), quantized[2])
    return node("Mul", node("Cast", sums, to=1), quantized[1])


ON_MATRICES = {
    "signed": exact(node("MatMulInteger", codes(19, 200, dtype=I8), weights(200, 37))),
    "unsigned-by-signed": exact(node("MatMulInteger", codes(2, 9, 80), weights(80, 24), zero())),
    "zero-points-by-column": exact(
        node("MatMulInteger", codes(9, 37), weights(37, 11, dtype=U8), zero(), zero(11))
    ),
    "two-inputs": exact(
        node("MatMulInteger", codes(3, 9, 48), codes(3, 48, 10), codes(), codes()),
    ),
    "weights-on-the-left": exact(
        node("MatMulInteger", weights(9, 70, dtype=U8), codes(2, 70, 10, dtype=I8), zero())
    ),
    "more-digits-than-a-float": exact(
        node(
            "MatMulInteger",
            uniform(250, 256, 3, 4099, dtype=U8),
            uniform(-128, -120, 4099, 5, dtype=I8),
        )
    ),
    "padding-is-the-zero-point": exact(
        node("ConvInteger", codes(2, 16, 5, 6), weights(9, 16, 3, 3), zero(), pads=[1, 2, 0, 1])
    ),
    "zero-point-at-run-time": exact(
        node(
            "ConvInteger",
            codes(1, 20, 7),
            weights(9, 20, 3, dtype=U8),
            codes(),
            zero(),
            pads=[2, 1],
        )
    ),
    "a-vector-and-a-half": exact(
        node("ConvInteger", node("Neg", codes(1, 24, 3, 3, dtype=I8)), weights(9, 24, 1, 1))
    ),
    "few-channels": exact(
        node(
            "ConvInteger",
            *(codes(2, 3, 9, 11), weights(9, 3, 7, 5, dtype=U8), zero(), zero()),
            **{"pads": [3, 2, 1, 4], "strides": [2, 3], "dilations": [1, 2]},
        )
    ),
    "narrow-groups": exact(
        node(
            "ConvInteger",
            *(codes(1, 24, 5, 5), weights(18, 4, 3, 3), zero(), zero(dtype=I8)),
            **{"group": 6, "pads": [1] * 4, "strides": [2, 1], "dilations": [1, 2]},
        )
    ),
    "qdq-gemm": node(
        "Gemm", decoded(codes(5, 96), zero()), by_channel(weights(50, 96), 0), normal(50), transB=1
    ),
    "qdq-by-rows-and-columns": node(
        "MatMul",
        decoded(codes(3, 40), zero(3), const(np.float32([0.5, 1, 2])), axis=0),
        by_channel(weights(40, 7), 1, zero(7, dtype=I8)),
    ),
    "qdq-two-inputs": node(
        "MatMul", decoded(codes(2, 20, 20), zero()), decoded(codes(2, 20, 20), zero())
    ),
    "qdq-transposed-weights": node(
        "MatMul", decoded(codes(5, 96), zero()), node("Transpose", by_channel(weights(50, 96), 0))
    ),
    "qdq-views-after-decoding": node(
        "MatMul",
        node("Reshape", decoded(codes(2, 9, 4, 8), zero()), [2, 9, 32]),
        node("Transpose", node("Slice", decoded(codes(2, 12, 32)), [1], [11], [1]), perm=[0, 2, 1]),
    ),
    "qdq-views-of-weights": node(
        "MatMul",
        decoded(codes(5, 96), zero()),
        node(
            "Slice",
            node("Reshape", decoded(weights(9600), zero(dtype=I8)), [96, 100]),
            [3],
            [60],
            [1],
        ),
    ),
    "qdq-residual-block": residual_block(),
    "dynamic": exact(dynamic(normal(2, 5, 64), 64, 24)),
}
QUICK = ("padding-is-the-zero-point", "qdq-gemm", "dynamic")
IN_FLOATS = {
    "scales-along-the-sum": node("MatMul", decoded(codes(5, 8)), by_channel(weights(8, 6), 0)),
    "scales-by-input-channel": node(
        "Conv", decoded(codes(1, 8, 4)), by_channel(weights(6, 8, 3), 1)
    ),
    "scales-transposed-into-the-sum": node(
        "MatMul",
        node("Transpose", decoded(codes(3, 5), None, const(np.float32([0.5, 1, 2])), axis=0)),
        decoded(weights(3, 6)),
    ),
    "scales-in-blocks": node(
        "MatMul",
        decoded(codes(5, 32)),
        decoded(weights(32, 6), None, const(np.full((2, 6), 0.25, "f4")), axis=0, block_size=16),
    ),
    "float-weights": node("MatMul", decoded(codes(5, 8)), const(normal(8, 6))),
    "sixteen-bits": node("MatMul", decoded(codes(5, 8, dtype=np.int16)), decoded(weights(8, 6))),
    "centre-between-codes": node(
        "Conv",
        node("Sub", node("Cast", codes(1, 3, 5, 5), to=1), 127.5),
        decoded(weights(4, 3, 3, 3)),
        pads=[1] * 4,
    ),
    "sums-beyond-int32": node(
        "MatMul",
        decoded(np.full((2, 70_000), 255, U8)),
        decoded(const(np.full((70_000, 2), 128, U8))),
    ),
}


def engines(*results, **options):
    return {x.engine.name for x in kernels_of(*results, **options) if x.engine}


@table({name: ON_MATRICES[name] for name in QUICK})
def test_values(row):
    row.check()


@pytest.mark.slow
@table({name: row for name, row in ON_MATRICES.items() if name not in QUICK})
def test_more_values(row):
    row.check()


@pytest.mark.slow
@configurations("fp16", "no-matrices", "small-limits")
@table({name: ON_MATRICES[name] for name in ("narrow-groups", "qdq-gemm", "dynamic")})
def test_values_on_other_devices(row, precision):
    row.check(precision=precision)


@table(ON_MATRICES)
def test_every_spelling_reaches_integer_matrices(row):
    assert engines(*row.results) == {"integers"}


@table(IN_FLOATS)
def test_near_misses_stay_in_floats(row):
    assert "integers" not in engines(*row.results)


@pytest.mark.slow
@table(IN_FLOATS)
def test_values_of_near_misses(row):
    row.check()


@pytest.mark.slow
def test_open_sizes():
    sums = node("MatMulInteger", codes("m", "k"), codes("k", 9), zero(), zero())
    sizes = [{"m": 5, "k": 70}, {"m": 7, "k": 64}, {"m": 1, "k": 3}, {"m": 2, "k": 0}]
    check(sums, sizes=sizes, oracle=reference)


@pytest.mark.slow
def test_sums_that_are_quantised_round_ties_to_even():
    sums = node(
        "MatMulInteger", uniform(0, 4, 64, 32, dtype=U8), const(uniform(-3, 4, 32, 16, dtype=I8))
    )
    y = node("Cast", sums, to=1)
    check(node("QuantizeLinear", y, 14.0, const(I8(0))), oracle=reference)


def test_a_huge_scale():
    x = np.float32([-3e38, -1e38, 0, 1.4e38, 3e38])
    check(node("QuantizeLinear", x, 1e38, const(I8(0))), oracle=reference)


@pytest.mark.slow
def test_doubling_the_scale_of_codes_rounds_ties_to_even():
    operands = codes(16, 32), 0.5, zero(), weights(32, 16), 2.0**-8, const(I8(0))
    scale, centre = np.float32(0.014773869), const(U8(128))
    y = decoded(node("QLinearMatMul", *operands, 1.0, centre), centre, const(scale))
    coarse = (
        node("QuantizeLinear", x, const(2 * scale), centre) for x in (y, node("Transpose", y))
    )
    check(*coarse, oracle=reference)


@pytest.mark.slow
def test_padding_of_the_model_is_not_the_zero_point():
    x = node("ConvInteger", codes(1, 16, 4, 4), weights(16, 16, 1, 1))
    x = node("Pad", node("Cast", x, to=2), [0, 0, 1, 1, 0, 0, 1, 0])
    check(node("ConvInteger", x, weights(8, 16, 3, 3), zero(), pads=[1] * 4), oracle=reference)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [1, 3])
def test_a_tile_of_a_gpu(monkeypatch, splits):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))
    if not (engine := integers.engine_of(device.capabilities)):
        pytest.skip("the device has no integer matrices")
    tile = next(
        x for x in engine.tiles(device.capabilities) if (x.fragments, x.warps[2]) == ((3, 2, 1), 2)
    )
    tile = replace(tile, splits=splits)
    pick_tiles(monkeypatch, lambda _, tiles: tile if isinstance(tiles[0], type(tile)) else tiles[0])
    filters = weights(40, 128, 3, 3)
    check(node("ConvInteger", codes(1, 128, 6, 7), filters, zero(), pads=[1] * 4), oracle=reference)


def test_contrib_products_reach_integer_matrices():
    a, b, a_zero = codes(9, 80), weights(80, 24), zero()
    results = (
        contrib("QGemm", a, 0.5, a_zero, b, 0.5, zero(dtype=I8)),
        contrib("MatMulIntegerToFloat", a, b, 0.5, 0.5, a_zero),
        contrib("DynamicQuantizeMatMul", normal(9, 80), b, 0.5),
        node("QLinearMatMul", a, 0.5, a_zero, b, 0.5, zero(dtype=I8), 0.5, zero()),
    )
    assert engines(*results) == {"integers"}


def test_a_device_without_them_multiplies_floats():
    options = Options(features.without(LARGE, "int8"), half=True)
    kernels = compiled(model_of(residual_block()), options)[0].kernels
    assert {x.anchors[0].dtype.name for x in kernels if x.family == "matmul"} == {"float32"}


def test_codes_stay_codes_between_layers():
    kernels = kernels_of(residual_block(batch=8, side=58))
    assert [x.family for x in kernels] == [
        *["elementwise"] * 2,
        "matmul",
        "window",
        *["matmul"] * 3,
    ]
    assert {x.storage.dtype.itemsize for x in kernels} == {1}
    assert {x.storage.layout.axis for x in kernels[1:-1]} == {1}


def depthwise_block():
    x = rounded(conv(decoded(codes(8, 16, 56, 56), zero()), 96, 16, 1, 1), 1 / 8, I8(-9))
    x = rounded(conv(x, 96, 1, 3, 3, group=96, pads=[1] * 4), 1 / 4, I8(3))
    return node("QuantizeLinear", conv(x, 24, 96, 1, 1), 2.0)


def test_a_depthwise_convolution_reads_codes():
    kernels = kernels_of(depthwise_block())
    assert [x.family for x in kernels] == ["matmul", "window", "matmul"]
    assert {x.storage.dtype.itemsize for x in kernels} == {1}


@pytest.mark.slow
def test_values_of_a_depthwise_block():
    check(depthwise_block())


def test_dynamic_quantisation_takes_one_stage_after_a_producer():
    hidden = node("Relu", dynamic(normal(2048, 768), 768, 768))
    stages = compiled(model_of(dynamic(hidden, 768, 768)), Options(LARGE))[0].stages
    families = [{kernel.family for kernel, _ in stage} - {"clear"} for stage in stages]
    assert families == [{"reduce"}, *[{"elementwise"}, {"matmul"}] * 2]


def eighths(*shape):
    return node("Div", node("Cast", uniform(-16, 17, *shape, dtype=np.int32), to=1), 8.0)


PRODUCT = node("MatMul", eighths(9, 20), eighths(20, 13))
PEAKS = node("MaxPool", eighths(1, 5, 7, 7), kernel_shape=[2, 2])
PRODUCERS = {
    "product": node("Transpose", PRODUCT),
    "all-positive": node("Add", PRODUCT, 100.0),  # The padding of its vectors must not count.
    "all-negative": node("Sub", PEAKS, 100.0),
    "reduction": node("ReduceSum", eighths(37, 50), [1]),
}
MEASURED = {name: node("DynamicQuantizeLinear", x, outputs=3) for name, x in PRODUCERS.items()}


@table(MEASURED)
def test_a_producer_notes_the_reach(row):
    assert "clear" in [x.family for x in kernels_of(*row.results)]


@pytest.mark.slow
@table(MEASURED)
def test_the_reach_is_that_of_each_call(row):
    row.check(sizes=[None] * 3)


def test_the_reach_of_a_part_is_reduced_by_itself():
    part = node("DynamicQuantizeLinear", node("Slice", PRODUCT, [1], [5]), outputs=3)
    assert "clear" not in [x.family for x in kernels_of(part, PRODUCT)]
