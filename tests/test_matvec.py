"""Products of a few rows, alone and with the normalisation and the gate around them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.planner.costs import matvec as costs
from onnx2gpu.targets import target_for
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import case, configurations, const, node, normal, table, uniform
from tests.planning import kernels_of, pick_tiles

TOLERANCE = (1e-4, 1e-4)


def quantized(x, depth, columns, bits=4, block=32, zeros=None):
    blocks = -(-depth // block)
    codes = uniform(0, 256, columns, blocks, block * bits // 8, dtype=np.uint8)
    dtype = getattr(x, "dtype", np.float32)
    scales = normal(columns, blocks, scale=1 / (2**bits * depth**0.5), dtype=dtype)
    points = {
        "packed": [const(uniform(0, 256, columns, -(-blocks * bits // 8), dtype=np.uint8))],
        "float": [const(uniform(6, 9, columns, blocks, dtype=dtype))],
    }.get(zeros, [])
    operands = x, const(codes), const(scales), *points
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return node("com.microsoft.MatMulNBits", *operands, **sizes)


def dense(x, depth, columns):
    return node("MatMul", x, const(normal(depth, columns, scale=depth**-0.5)))


def normalized(kind, *shape):
    return node(kind, normal(*shape), const(normal(shape[-1])))


def gated(x, product, *sizes):
    gate = product(x, *sizes)
    return node("Mul", node("Mul", gate, node("Sigmoid", gate)), product(x, *sizes))


def ours(*results):
    return case(*results, opset=23, tolerance=TOLERANCE)


RMS = normalized("RMSNormalization", 1, 1, 320)
LAYER = normalized("LayerNormalization", 2, 1, 96)
FUSED = {
    "four-bits": quantized(normal(1, 1, 576), 576, 40),
    "ragged": quantized(normal(1, 200), 200, 37),
    "eight-bits": quantized(normal(3, 128), 128, 24, bits=8, block=64),
    "two-bits": quantized(normal(1, 96), 96, 9, bits=2),
    "odd-depth": quantized(normal(2, 37), 37, 5, block=16),
    "packed-zeros": quantized(normal(1, 160), 160, 12, zeros="packed"),
    "float-zeros": quantized(normal(8, 64), 64, 20, zeros="float"),
    "dense": node("Add", dense(normal(1, 301), 301, 230), normal(1, 230)),
    "rms-gate": gated(RMS, quantized, 320, 44),
    "dense-gate": gated(RMS, dense, 320, 210),
    "layer-norm": quantized(LAYER, 96, 96),
}
APART = {
    "two-readers": [quantized(RMS, 320, 16), quantized(RMS, 320, 8)],
    "norm-as-residual": [node("Add", quantized(LAYER, 96, 96), LAYER)],
    "transposed-sibling": [
        node("Mul", quantized(x := normal(4, 32), 32, 4), node("Transpose", quantized(x, 32, 4)))
    ],
    "other-rows": [node("Mul", *(quantized(normal(1, 32), 32, 8) for _ in range(2)))],
}


@configurations("fp32", "fp16")
@table({k: ours(x) for k, x in FUSED.items()} | {k: ours(*x) for k, x in APART.items()})
def test_products(row, precision):
    row.check(precision=precision)


def test_an_infinity_stays_one():
    x = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
    x[0, 9], x[1, 40] = np.inf, -np.inf
    ours(quantized(x, 64, 20, zeros="float")).check()


@configurations("no-subgroups", "small-limits")
def test_without_the_kernel(precision):
    ours(FUSED["rms-gate"]).check(precision=precision)


@pytest.mark.parametrize("name", FUSED)
def test_it_is_one_kernel(name):
    assert [kernel.family for kernel in kernels_of(FUSED[name], opset=23)] == ["matvec"]


def test_each_reader_of_a_normalisation_computes_it():
    kernels = kernels_of(*APART["two-readers"], opset=23)
    assert [(kernel.family, len(kernel.anchors)) for kernel in kernels] == [("matvec", 2)] * 2


@pytest.mark.parametrize("name", ["norm-as-residual", "transposed-sibling", "other-rows"])
def test_a_near_miss_keeps_its_kernels(name):
    assert len(kernels_of(*APART[name], opset=23)) == 2


@pytest.mark.parametrize("rank", [0, 9, -1])
def test_the_tiles_of_a_gpu(monkeypatch, rank):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))
    pick_tiles(monkeypatch, lambda _, candidates: candidates[rank % len(candidates)])
    ours(quantized(RMS, 320, 37)).check()


@pytest.mark.parametrize("subgroup", [4, 8, 16, 32, 64, 128])
def test_every_size_of_subgroup_has_a_tile_for_short_rows(subgroup):
    target = target_for(Capabilities(subgroup_size=subgroup))
    for rows, vectors, products in itertools.product(range(1, 9), (1, 2, 9, 40), (1, 2)):
        assert costs.candidates(costs.Problem(rows, 17, vectors, 32, products, 0), target)
