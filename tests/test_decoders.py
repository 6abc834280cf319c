"""Decoders with random weights, in each exporter's spelling, against ONNX Runtime."""

import numpy as np
import pytest

import onnx2gpu
from models import decoders
from models.generation import Decoder, MergedDecoder
from onnx2gpu_runtime.memory.transfers import Transfers
from tests.decoding import Oracle, decode
from tests.oracle import configurations, relative_error, slow_except
from tests.text_models import segments

PROMPTS, STEPS = [[5, 900, 17], [3, 2, 1]], 3
HALF_ERROR = 1e-2


@pytest.mark.parametrize("weights", decoders.BITS)
def test_all_spellings_are_one_model(weights, tmp_path):
    paths = [decoders.write(tmp_path / f"{s}.onnx", "tiny", weights, s) for s in decoders.SPELLINGS]
    forced = np.arange(2 * STEPS).reshape(STEPS, 2)
    first, *others = (decode(Decoder(Oracle(path)), PROMPTS, STEPS, forced) for path in paths)
    assert 0.5 < first.std(dtype=float) < 2
    assert max(relative_error(other, first) for other in others) < HALF_ERROR


# The software driver takes about a second to compile each shader that uses matrices.
@configurations("no-matrices", slow=["fp32"])
@pytest.mark.parametrize("spelling", slow_except(["genai"], decoders.SPELLINGS))
def test_a_spelling_decodes_like_onnx_runtime(spelling, precision, tmp_path):
    path = decoders.write(tmp_path / "model.onnx", spelling=spelling)
    want = decode(Decoder(Oracle(path)), PROMPTS, STEPS)
    decoder = Decoder(onnx2gpu.Session(path, precision=precision))
    got = decode(decoder, PROMPTS, STEPS, forced=want.argmax(-1))
    assert max(map(relative_error, got, want)) < HALF_ERROR


@pytest.mark.slow
def test_a_merged_decoder_decodes_like_onnx_runtime(tmp_path, monkeypatch):
    shape = decoders.Shape(layers=1, width=32, inner=64, heads=2, kv_heads=2, vocabulary=1024)
    path = decoders.write_whisper(tmp_path / "model.onnx", shape)
    encoded = decoders.halves("encoded", (2, 10, shape.width)).astype(np.float32)
    session = onnx2gpu.Session(path)
    want = decode(MergedDecoder(Oracle(path), encoded), PROMPTS, STEPS)
    decoder = MergedDecoder(session, session.upload("encoder_hidden_states", encoded))
    assert max(map(relative_error, decode(decoder, PROMPTS, STEPS), want)) < 1e-4

    tokens = np.array(PROMPTS)
    _, cache = decoder.step(tokens, decoder.empty_cache(2), 0)
    _, cache = decoder.step(tokens[:, :1], cache, 3)
    workspace, slots = session._executor._idle[0].workspace, [x.slot for x in cache]
    before = segments(session).planned, workspace.recorded
    for transfer in ("copy", "read", "write"):
        monkeypatch.delattr(Transfers, transfer)
    for length in range(4, 12):
        _, cache = decoder.step(tokens[:, :1], cache, length)
    assert (segments(session).planned, workspace.recorded) == before
    assert [x.slot for x in cache] == slots
