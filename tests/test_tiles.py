"""The tiles that a GPU uses, which a software driver is never given by default."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.codegen.kernels import matmul
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import CONFIGURATIONS, case, check, configurations, const, node, normal, table
from tests.planning import LARGE, compiled, kernels_of, model_of, pick_tiles
from tests.test_matvec import dense, quantized

WANTED = {
    "waits": lambda tile: tile.buffers < 1 and tile.fragments == (2, 2, 3),
    "waits-in-layers": lambda tile: tile.buffers < 1 and tile.warps[2] == 2 and tile.passes > 1,
    "skews-by-two": lambda tile: tile.skew == 2 and tile.warps == (2, 2, 1),
    "skews-by-four": lambda tile: tile.skew == 4 and tile.warps == (4, 2, 2),
    "prefetches": lambda tile: tile.buffers > 0 and tile.fragments[2] == 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("wanted", WANTED.values(), ids=WANTED)
def test_convolutions_over_blocks_of_channels(monkeypatch, wanted):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))

    def first_wanted(problem, candidates):
        """FMAs, on a device without matrices, always prefetch."""
        return next(filter(wanted, problem.engine.tiles(device.capabilities)), candidates[0])

    pick_tiles(monkeypatch, first_wanted)
    y = node("Conv", normal(1, 3, 9, 11), const(normal(64, 3, 5, 7, scale=0.1)), pads=[2] * 4)
    check(node("Conv", y, const(normal(20, 64, 3, 3, scale=0.05)), pads=[1] * 4), precision="fp16")


def in_halves(rows, depth, columns, **options):
    return quantized(normal(rows, depth, dtype=np.float16), depth, columns, **options)


PRODUCTS = {
    "ragged": node("Relu", dense(normal(2, 37, 100), 100, 45)),
    "batched": node("MatMul", normal(3, 20, 72), normal(3, 72, 18)),
    "convolution": node("Conv", normal(1, 5, 9, 11), const(normal(20, 5, 3, 3)), pads=[1] * 4),
    "nibbles": in_halves(19, 160, 37),
    "nibbles-with-zeros": in_halves(12, 104, 24, zeros="packed"),
    "nibbles-with-float-zeros": in_halves(12, 64, 9, block=16, zeros="float"),
}


@configurations("fp16", slow=["no-layouts"])
@table({name: case(x) for name, x in PRODUCTS.items()})
def test_products_of_halves(row, precision):
    row.check(precision=precision)


@configurations("fp32", "fp16", "limbs", "no-layouts")
@pytest.mark.slow
def test_unaligned_rows_are_stored_one_by_one(monkeypatch, precision):
    monkeypatch.setattr(matmul, "MIN_UNALIGNED_RESULTS", 0)
    y = node("Add", node("MatMul", normal(2, "n", 40), normal(2, 40, 45)), normal(45))
    check(y, sizes=[{"n": 37}, {"n": 50}], precision=precision)


@pytest.mark.slow
def test_a_staged_tile_of_a_gpu_with_split_sums(monkeypatch):
    device = open_device()
    capabilities = CONFIGURATIONS["no-layouts"].applied_to(device.capabilities)
    monkeypatch.setattr(device, "capabilities", replace(capabilities, software=False))
    pick_tiles(monkeypatch, lambda _, tiles: next((t for t in tiles if t.splits == 2), tiles[0]))
    check(in_halves(70, 256, 70), precision="fp16")


@pytest.mark.parametrize("rows", [64, 2048])
def test_codes_go_straight_into_the_product(rows):
    x = normal(rows, 2048, dtype=np.float16)
    kernels = kernels_of(quantized(x, 2048, 2048))
    assert [(kernel.family, kernel.engine.name) for kernel in kernels] == [("matmul", "fragments")]


def test_fewer_registers_give_smaller_tiles():
    def sums_of_a_thread(architecture):
        options = Options(replace(LARGE, matrix=None, architecture=architecture))
        compilation, _ = compiled(model_of(dense(normal(2048, 1024), 1024, 2048)), options)
        (kernel,) = compilation.kernels
        return kernel.tile.rows * kernel.tile.columns * kernel.tile.warps[2] // kernel.tile.threads

    assert sums_of_a_thread("xe") <= 32 < sums_of_a_thread("hopper")
