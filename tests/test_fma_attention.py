"""Flash attention without matrices: any head, any tile, and no buffer of scores."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.planner.costs.fma_attention import FmaAttentionTile
from onnx2gpu.planner.options import Options
from tests.oracle import Example, check, configurations, node, normal, reference
from tests.planning import LARGE, compiled, model_of, pick_tiles

PLAIN = replace(LARGE, matrix=None, subgroup_size=None, multiprocessors=8, shared_bytes=16_384)
TILES = {
    "two-bands": (15, 20, FmaAttentionTile(2, 1, 4, 4, 8, 2)),
    "three-strips": (72, 72, FmaAttentionTile(1, 1, 4, 6, 8, 1)),
    "ten-across": pytest.param(
        80, 80, FmaAttentionTile(4, 2, 16, 10, 16, 1), marks=pytest.mark.slow
    ),
    "wide": pytest.param(512, 300, FmaAttentionTile(8, 1, 8, 16, 8, 2), marks=pytest.mark.slow),
}


def attention(heads, queries, keys, depth, width, *mask, **attributes):
    q, k = normal(1, heads, queries, depth), normal(1, 2, keys, depth)
    return node("Attention", q, k, normal(1, 2, keys, width), *mask, **attributes)


@configurations("no-subgroups")
@pytest.mark.parametrize(("depth", "width", "tile"), TILES.values(), ids=list(TILES))
def test_any_tile_suits_any_lengths(monkeypatch, precision, depth, width, tile):
    pick_tiles(monkeypatch, lambda _, tiles: tile if type(tiles[0]) is type(tile) else tiles[0])
    result = attention(4, "m", "n", depth, width, normal("m", "n"), is_causal=1)
    sizes = [{"m": 70, "n": 90}, {"m": 67, "n": 41}]
    session = check(result, opset=23, sizes=sizes, oracle=reference)
    profile = session.profile(Example(result).feeds(sizes[0]), repeats=0)
    assert profile.dispatches[-1].kernel == "fma_attention"


@configurations("no-matrices")
def test_whole_blocks_may_be_hidden_and_nan_keeps_to_its_row(precision):
    mask = np.zeros((10, 100), np.float32)
    mask[0, :70] = mask[1, 3:] = -np.inf
    mask[2, :50], mask[3], mask[4, 60] = np.finfo(np.float32).min, -300, np.nan
    check(attention(2, 10, 100, 16, 16, mask), opset=23, precision=precision, oracle=reference)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("head", [64, 72, 512])
def test_memory_is_linear_in_the_length(head, half):
    model = model_of(attention(16, 8192, 8192, head, head), opset=23)
    compilation, extents = compiled(model, Options(PLAIN, half=half))
    assert compilation.kernels[-1].family == "fma_attention"
    assert max(extents.nbytes) <= 16 * 8192 * head * 4


def test_a_few_queries_share_out_many_keys():
    compilation, _ = compiled(model_of(attention(2, 4, 2000, 64, 64), opset=23), Options(PLAIN))
    assert "fma_attention" not in [kernel.family for kernel in compilation.kernels]


def test_matrices_store_no_more_scores_than_a_binding_holds():
    options = Options(LARGE, half=True)
    for length, family in (1024, "matmul"), (8192, "fma_attention"):
        model = model_of(attention(16, length, length, 512, 512), opset=23)
        assert compiled(model, options)[0].kernels[-1].family == family
