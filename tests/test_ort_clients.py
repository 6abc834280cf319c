"""Libraries that import ONNX Runtime themselves, unchanged, on its CPU and on onnx2gpu."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks.rapidocr_pages import read_pages
from models import pages, real_models
from models.real_models import CACHE, Hub
from tests import clients


@pytest.fixture(params=["stand-in", pytest.param("provider", marks=pytest.mark.slow)])
def on_both(request):
    return partial(clients.on_both, request.param)


def identify(texts):
    from magika import Magika

    identifier = Magika()
    results = [identifier.identify_bytes(text.encode()) for text in texts]
    return [str(result.output.label) for result in results], [result.score for result in results]


def test_magika(on_both):
    texts = [
        "import os\n\n" + "def step(path):\n    return os.path.join(path, 'x')\n\n" * 20,
        "id,name,price\n" + "".join(f"{i},item{i},{i * 7}.50\n" for i in range(30)),
    ]
    (labels, scores), (their_labels, their_scores) = on_both(identify, texts)
    assert labels == their_labels == ["python", "csv"]
    np.testing.assert_allclose(scores, their_scores, atol=1e-4)


@pytest.mark.slow
def test_rapidocr(on_both):
    picture = pages.page(0, 640, 300)
    (ours,), (theirs,) = on_both(read_pages, [picture], None, False)
    assert ours.lines == theirs.lines
    assert ours.lines[0] == "Harbour Notes"
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-3)


def speak(model, settings, text):
    from piper import PiperVoice, SynthesisConfig

    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = PiperVoice.load(model, settings).synthesize(text, without_noise)
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


@pytest.mark.slow
def test_piper(on_both):
    voice = real_models.MODELS["piper"].source
    settings = Hub(voice.repo, f"{voice.file}.json").fetch(CACHE)
    ours, theirs = on_both(speak, real_models.path("piper"), settings, "Hello there. It works.")
    assert len(ours) == len(theirs) > 20_000
    assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs)


def embed(folder, texts):
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, cache_dir=folder, specific_model_path=folder)
    return np.stack(list(model.embed(texts, batch_size=2)))


@pytest.mark.slow
def test_fastembed(on_both, tmp_path):
    (tmp_path / "model.onnx").write_bytes(real_models.path("minilm").read_bytes())
    repo = real_models.MODELS["minilm"].source.repo
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        fetched = Hub(repo, f"{name}.json").fetch(CACHE)
        Path(tmp_path, fetched.name).write_bytes(fetched.read_bytes())
    texts = ["How do I reset my password?", "I forgot my login.", "Apples ripen in September."]
    ours, theirs = on_both(embed, str(tmp_path), texts)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert ours[0] @ ours[1] > ours[0] @ ours[2]
