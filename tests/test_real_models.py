"""Trained third-party models, against ONNX Runtime at two input shapes each."""

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import onnx2gpu
from models import demo, real_models
from tests.oracle import onnxruntime, relative_error, slow_except

QUICK = {("ppocr_cls", "fp32")}
LIMITS = {"fp32": 1e-4, "fp16": 3e-2}
"""Of the relative L2 error."""
SENSITIVE = {"piper": 1e-3, "kokoro": 6e-2}
"""On these, ONNX Runtime's own optimisation levels disagree by more. Both round durations to
whole frames, so in fp16 their sound can have another length."""


def comparable(name, output):
    if name == "kokoro":  # Rounding moves its phase, but not its spectrum.
        return np.abs(np.fft.rfft(output.reshape(-1, 600)))
    return output


RUNS = [
    (name, mode)
    for name in real_models.MODELS
    for mode in LIMITS
    if name != "minilm_int8" and (mode == "fp32" or name not in SENSITIVE)
]


@pytest.mark.parametrize(("name", "mode"), slow_except(QUICK, RUNS))
def test_matches_onnx_runtime(name, mode, tmp_path):
    path = real_models.path(name)
    ours = onnx2gpu.Session(onnx2gpu.convert(path, tmp_path / "model.bin"), precision=mode)
    reference = onnxruntime.InferenceSession(path)
    for feed in real_models.feeds(name):
        for got, want in zip(ours.run(None, feed), reference.run(None, feed), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            error = relative_error(comparable(name, got), comparable(name, want))
            assert error <= max(LIMITS[mode], SENSITIVE.get(name, 0))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("piper", 0.07), ("kokoro", 0.15)])
def test_speech_in_half_precision(name, limit):
    """On the short sentence, none of whose durations is next to a tie.

    A waveform is sensitive to rounding: with one phoneme changed, piper's error is 0.005 to 0.05.
    """
    path, feed = real_models.path(name), real_models.feeds(name)[1]
    (got,) = onnx2gpu.Session(path, precision="fp16").run(None, feed)
    (want,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert relative_error(comparable(name, got), comparable(name, want)) <= limit


@pytest.mark.slow
def test_quantised_encoder_is_as_near_its_original_as_in_onnx_runtime():
    """One activation next to a tie, rounded the other way, moves the output by up to 10%.

    ONNX Runtime does that to itself if a weight changes by one unit in the last place, so the
    float32 model is the yardstick.
    """
    path = real_models.path("minilm_int8")
    ours, theirs = onnx2gpu.Session(path), onnxruntime.InferenceSession(path)
    original = onnxruntime.InferenceSession(real_models.path("minilm"))
    for feed in real_models.feeds("minilm_int8"):
        (got,), (other,), (want,) = (s.run(None, feed) for s in (ours, theirs, original))
        assert relative_error(got, want) == pytest.approx(relative_error(other, want), rel=0.02)


@pytest.mark.slow
def test_demo_finds_every_line(tmp_path):
    result = CliRunner().invoke(demo.main, ["--folder", str(tmp_path)], catch_exceptions=False)
    assert "Found 9 lines" in result.output
    with Image.open(tmp_path / "found.png") as picture:
        assert picture.size == (640, 480)
