"""Caches grow in place and no array ever changes. One query reads them with its own kernel."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import onnx2gpu
from models import decoders
from models.generation import Decoder
from onnx2gpu.planner import storage
from onnx2gpu_runtime.devices.device import open_device
from tests.decoding import Oracle
from tests.oracle import check, configurations, node, normal, relative_error, slow_except
from tests.planning import pick_tiles
from tests.text_models import assert_same, floats, integer, parse, segments

GROWING = parse("""
    main (float[b, 2, past, 3] cache, float[b, 2, new, 3] x, int64[1] at)
            => (float[b, 2, all, 3] longer, float[b, 2, 1, 3] total, float[b, 2, 1, 3] picked) {
        longer = Concat <axis = 2> (cache, x)
        axes = Constant <value_ints = [2]> ()
        total = ReduceSum (longer, axes)
        picked = Gather <axis = 2> (x, at)
    }""")


@pytest.fixture
def session(monkeypatch):
    """Its caches start with room for only four entries."""
    monkeypatch.setattr(storage, "MOST_FIRST_ENTRIES", 4)
    return onnx2gpu.Session(GROWING)


def extended(session, cache, x, at=0):
    feed = {"cache": cache, "x": x, "at": integer([at])}
    longer, total, _ = session.run(None, feed, on_device=["longer"])
    want = np.concatenate([cache, x], 2)
    assert_same(total, want.sum(2, keepdims=True))
    return longer


def entries(count, seed=0):
    return floats(2, 2, count, 3, seed=seed)


def test_a_cache_moves_only_when_it_doubles(session):
    cache, slots = entries(1), []
    for seed in range(16):
        cache = extended(session, cache, entries(1, seed))
        slots.append(cache.slot.serial)
    assert [slots.count(serial) for serial in dict.fromkeys(slots)] == [3, 4, 8, 1]


def test_memory_that_a_cache_has_outgrown_is_freed(own_device):
    session, block = onnx2gpu.Session(GROWING), 2 * 2 * 3 * 4 << 16
    cache = extended(session, entries((1 << 16) - 1), entries(1))
    before = own_device.allocated_bytes
    cache = extended(session, cache, entries(1))
    assert cache.shape[2] == (1 << 16) + 1
    assert own_device.allocated_bytes - before < 1.5 * block  # Twice the block came, and it went.


def test_a_cache_whose_length_a_guard_bounds():
    model = parse("""
        main (float[past] cache, float[1] x) => (float[all] longer, float[some] last) {
            longer = Concat <axis = 0> (cache, x)
            start = Constant <value_ints = [-2]> ()
            end = Constant <value_ints = [100]> ()
            last = Slice (longer, start, end)
        }""")
    session, want = onnx2gpu.Session(model), floats(102)
    cache = want[:98]
    for length in range(99, 103):
        feed = {"cache": cache, "x": want[length - 1 : length]}
        cache, last = session.run(None, feed, on_device=["longer"])
        assert_same(last, want[:length][-2:100])
    assert_same(cache.numpy(), want)


def test_dropped_entries_leave_their_room(session):
    past = extended(session, entries(4), entries(1))
    first = extended(session, past, entries(1, seed=1))
    assert first.slot == past.slot != extended(session, past, entries(1, seed=2)).slot
    shorter = first[:, :, :4]
    assert shorter.slot == past.slot != extended(session, shorter, entries(1)).slot
    del first, past
    assert extended(session, shorter, entries(1, seed=3)).slot == shorter.slot


@pytest.mark.parametrize("seed", range(3))
def test_no_array_ever_changes(session, seed):
    choose = random.Random(seed)
    kept = [(session.upload("cache", entries(2)), entries(2))]

    def grown(pair, x):
        return extended(session, pair[0], x), np.concatenate([pair[1], x], 2)

    with ThreadPoolExecutor(2) as threads:
        for step in range(60):
            array, values = pair = choose.choice(kept[-3:])
            x = entries(choose.choice([1, 1, 1, 3]), seed=step)
            match choose.choice(["grow", "grow", "fork", "fail", "cut", "reorder", "drop"]):
                case "grow":
                    kept.append(grown(pair, x))
                case "fork":
                    kept += threads.map(grown, [pair] * 2, [x, -x])
                case "fail":
                    with pytest.raises(onnx2gpu.InputError, match="out of range"):
                        extended(session, array, x, at=7)
                case "cut":
                    length = choose.randint(1, values.shape[2])
                    kept.append((array[:, :, :length], values[:, :, :length]))
                case "reorder":
                    kept.append((array[[1, 1]], values[[1, 1]]))
                case "drop" if len(kept) > 1:
                    del kept[choose.randrange(len(kept))]
            del array, pair
            for array, values in kept:
                np.testing.assert_array_equal(array.numpy(), values)


def test_a_redo_in_float32_appends_once():
    text = """
        main (float[past, 32] cache, float[4, 32] x) => (float[all, 32] longer) {
            large = MatMul (x, up)
            y = MatMul (large, down)
            longer = Concat <axis = 0> (cache, y)
        }"""
    up, down, x = floats(32, 32) * 100, floats(32, 32, seed=1) / 100, floats(4, 32)
    session = onnx2gpu.Session(parse(text, up=up, down=down), precision="fp16")
    (past,) = session.run(None, {"cache": x, "x": x}, on_device=True)
    before = past.numpy()
    (longer,) = session.run(None, {"cache": past, "x": x * 1000}, on_device=True)
    assert segments(session).compiler.repairs.repaired and longer.slot == past.slot
    np.testing.assert_array_equal(longer[:8].numpy(), before)
    assert_same(longer[8:].numpy(), x * 1000 @ up @ down, "fp16")


INDICES = [
    *(0, -1, (slice(None), -1), (Ellipsis, 1), [1, 0, 1], (slice(None, None, -1), None, 1)),
    *((0, Ellipsis, slice(1, 3), slice(None)), ([0, 1], slice(None), [4, 2]), (1, 1, 1, 1)),
    *(np.array([True, False]), (slice(None), slice(0)), (Ellipsis, slice(2)), (), None),
]


@pytest.mark.parametrize("grown", [False, True])
def test_indexing_is_numpys(session, grown):
    values = entries(5)
    array = extended(session, values[:, :, :4], values[:, :, 4:])
    array = array if grown else session.upload("cache", values)
    for index in INDICES:
        assert isinstance(array[index], onnx2gpu.DeviceArray)
        np.testing.assert_array_equal(array[index].numpy(), values[index], strict=True)
    with pytest.raises(IndexError, match="out of bounds"):
        array[2]


@pytest.mark.parametrize("spelling", slow_except(["genai"], ["genai", "optimum", "dynamo"]))
def test_no_token_plans_and_few_record(spelling, tmp_path):
    shape = decoders.Shape(layers=2, width=64, inner=64, heads=4, kv_heads=2, vocabulary=32)
    path = decoders.write(tmp_path / "model.onnx", shape, spelling=spelling)
    decoder, text = Decoder(onnx2gpu.Session(path)), np.arange(1100)[None] % 32
    _, cache = decoder.step(text[:, :1], decoder.empty_cache(), 0)
    _, cache = decoder.step(text[:, 1:2], cache, 1)
    (runner,) = decoder.session._executor._idle
    planned, recorded = segments(decoder.session).planned, runner.workspace.recorded
    for length in range(2, text.shape[1]):
        past = cache
        logits, cache = decoder.step(text[:, length : length + 1], past, length)
    assert segments(decoder.session).planned == planned
    assert runner.workspace.recorded - recorded <= 3
    want, _ = Decoder(Oracle(path)).step(text[:, -1:], [x.numpy() for x in past], length)
    assert relative_error(logits, want) < 1e-2


def test_padded_sequences_are_continued_where_they_end(tmp_path):
    shape = decoders.Shape(layers=1, width=64, inner=64, heads=4, kv_heads=2, vocabulary=32)
    path = decoders.write(tmp_path / "model.onnx", shape)
    decoder = Decoder(onnx2gpu.Session(path))
    cache = [decoders.halves(name, (2, 2, 5, 16)) for name in decoder.pasts]
    feed = decoder.feed(integer([[3], [4]]), cache, 5)
    feed["attention_mask"][1, -2:] = 0
    got = decoder.session.run(None, feed, on_device=decoder.presents)
    for ours, theirs in zip(got, Oracle(path).run(None, feed), strict=True):
        assert relative_error(np.asarray(ours)[..., :4, :], theirs[..., :4, :]) < 1e-2


def one_query(heads, shared, width, value_width=None, **attributes):
    keys, values = (normal(2, shared, "n", size) for size in (width, value_width or width))
    return node("Attention", normal(2, heads, 1, width), keys, values, **attributes)


LENGTHS = [{"n": 70}, {"n": 250}, {"n": 129}]


@configurations("fp32", "no-subgroups", "small-limits")
@pytest.mark.parametrize("sizes", [(6, 2, 64), (1, 1, 20, 7), (16, 1, 8), (2, 2, 136)])
def test_one_query(precision, sizes):
    check(one_query(*sizes, softcap=3.0), opset=23, sizes=LENGTHS, precision=precision)


@pytest.mark.parametrize("rank", [0, 7, -1])
def test_one_query_with_the_tiles_of_a_gpu(monkeypatch, rank):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))
    pick_tiles(monkeypatch, lambda _, candidates: candidates[rank])
    session = check(one_query(4, 2, 16), opset=23, sizes=LENGTHS[1:2])
    assert [x.kernel for x in segments(session).kept()[0].plan.dispatches] == ["decode"]
