"""Trained decoders, freshly exported, choose ONNX Runtime's tokens. See `make test-clients`."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from jinja2.sandbox import SecurityError

import onnx2gpu
from models.generation import Decoder, MergedDecoder
from models.real_models import CACHE
from tests.decoding import Oracle, decode
from tests.oracle import relative_error
from tests.provider.test_clients import SMOL, WHISPER, by_optimum, exported, speech  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("optimum"), reason="needs the extra client-tests"),
]
QUESTION, STEPS, HEAD_SIZE = "What is the capital of France?", 8, 64


def by_genai():
    newer = exported("transformers", "pip", "install", "--quiet", "transformers>=5", "--target")
    builder = "onnxruntime_genai.models.builder", "-m", SMOL, "-p", "int4", "-e", "cpu"
    options = "-c", CACHE / "hub", "--extra_options", "hf_token=false", "-o"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", newer, prepend=os.pathsep)
        return exported("SmolLM2-genai-int4", *builder, *options)


EXPORTERS = {
    "optimum": lambda: by_optimum(SMOL, "text-generation"),
    "dynamo": lambda: exported("SmolLM2-dynamo", "models.dynamo_export", SMOL),
    "genai": by_genai,
}


@pytest.fixture
def chat():
    from models import chat  # It imports tokenizers.

    return chat


def tokenizer_of(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_smollm(exporter, chat):
    folder = Path(EXPORTERS[exporter]())
    path, tokenizer = folder / "model.onnx", tokenizer_of(folder)
    prompt = [tokenizer.encode(chat.render(folder, QUESTION)).ids]
    sessions = onnx2gpu.Session(path), Oracle(path)
    got, want = (decode(Decoder(session, HEAD_SIZE), prompt, STEPS) for session in sessions)
    np.testing.assert_array_equal(got.argmax(-1), want.argmax(-1))
    assert relative_error(got, want) < 1e-4
    assert "Paris" in tokenizer.decode(got.argmax(-1).ravel())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_whisper(precision, speech):  # noqa: F811
    from transformers import WhisperFeatureExtractor

    folder = Path(by_optimum(WHISPER, "automatic-speech-recognition"))
    extract, tokenizer = WhisperFeatureExtractor.from_pretrained(folder), tokenizer_of(folder)
    feed = dict(extract(speech, sampling_rate=16_000, return_tensors="np"))
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompt = [tokenizer.encode(start, add_special_tokens=False).ids]

    def transcribe(open_model):
        (encoded,) = open_model(folder / "encoder_model.onnx").run(None, feed, on_device=True)
        decoder = MergedDecoder(open_model(folder / "decoder_model_merged.onnx"), encoded)
        return decode(decoder, prompt, steps=6).argmax(-1).ravel().tolist()

    got = transcribe(lambda path: onnx2gpu.Session(path, precision=precision))
    assert got == transcribe(Oracle)
    assert "weather is lovely" in tokenizer.decode(got)


def test_chat_stops_at_the_end_of_its_reply(chat):
    arguments = [EXPORTERS["optimum"](), QUESTION]
    result = CliRunner().invoke(chat.main, arguments, catch_exceptions=False)
    assert result.stdout == "The capital of France is Paris.\n"


def test_a_chat_template_cannot_reach_python(chat, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now.__globals__.keys() }}")
    with pytest.raises(SecurityError):
        chat.render(tmp_path, QUESTION)
