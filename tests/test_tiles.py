"""The tiles that a GPU uses, which a software driver is never given by default."""

from dataclasses import replace

import pytest

from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import check, const, node, normal
from tests.planning import pick_tiles

WANTED = {
    "waits": lambda tile: tile.buffers < 1 and tile.fragments == (2, 2, 3),
    "waits-in-layers": lambda tile: tile.buffers < 1 and tile.warps[2] == 2 and tile.passes > 1,
    "prefetches": lambda tile: tile.buffers > 0 and tile.fragments[2] == 2,
}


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
