"""Libraries that need the real ONNX Runtime, unchanged under `exec`. See `make test-clients`."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import onnx2gpu
from models import real_models
from models.real_models import CACHE, Hub
from tests import clients
from tests.test_ort_clients import speak

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("optimum"), reason="needs the extra client-tests"),
]
SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
PROMPT, SENTENCE = "The capital of France is", "The weather is lovely today."


def exported(name, *command):
    """The folder that a command writes, whose last argument it is."""
    folder = CACHE / "exports" / name
    if not folder.exists():
        unfinished = folder.with_suffix(".part")
        subprocess.run([sys.executable, "-m", *command, unfinished], check=True)
        unfinished.rename(folder)
    return str(folder)


def by_optimum(repo, task):
    command = "optimum.exporters.onnx", "--model", repo, "--task", f"{task}-with-past"
    return exported(repo.partition("/")[2], *command)


@pytest.fixture(scope="module")
def speech():
    """`SENTENCE`, spoken, at 16 kHz."""
    voice = real_models.MODELS["piper"].source
    settings = Hub(voice.repo, f"{voice.file}.json").fetch(CACHE)
    audio, *_ = clients.call("plain", speak, real_models.path("piper"), settings, SENTENCE)
    times = np.arange(0, len(audio), 22_050 / 16_000)
    return np.pad(np.interp(times, np.arange(len(audio)), audio), 8000).astype(np.float32)


def continue_text(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        ORTModelForCausalLM.from_pretrained(folder),
    )
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8)
    return tokenizer.decode(tokens[0])


def test_optimum_generates_text():
    ours, theirs = clients.on_both("provider", continue_text, by_optimum(SMOL, "text-generation"))
    assert ours == theirs and "Paris" in ours


def transcribe_with_optimum(folder, audio):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    features = processor(audio, sampling_rate=16_000, return_tensors="pt")
    tokens = ORTModelForSpeechSeq2Seq.from_pretrained(folder).generate(**features)
    return processor.decode(tokens[0], skip_special_tokens=True)


def transcribe_with_onnx_asr(folder, audio):
    import onnx_asr

    return onnx_asr.load_model("whisper", folder).recognize(audio)


@pytest.mark.parametrize("transcribe", [transcribe_with_optimum, transcribe_with_onnx_asr])
def test_whisper(transcribe, speech):
    folder = by_optimum(WHISPER, "automatic-speech-recognition")
    ours, theirs = clients.on_both("provider", transcribe, folder, speech)
    assert ours == theirs and "weather is lovely" in ours


def embed(texts):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return SentenceTransformer(name, backend="onnx").encode(texts)


def test_sentence_transformers():
    ours, theirs = clients.on_both("provider", embed, [PROMPT, SENTENCE])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def find_speech(audio):
    import silero_vad
    import torch

    model = silero_vad.load_silero_vad(onnx=True)
    return silero_vad.get_speech_timestamps(torch.from_numpy(audio), model)


def test_silero_vad(speech):
    ours, theirs = clients.on_both("provider", find_speech, speech)
    assert ours == theirs and len(ours) == 1


def generate_with_genai(folder, name, shares_buffers):
    import onnxruntime_genai as genai

    configuration = genai.Config(folder)
    if name:
        onnx2gpu.provider.register(genai, name)
        configuration.append_provider(name)
    model = genai.Model(configuration)
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    parameters.set_search_options(max_length=14, past_present_share_buffer=shares_buffers)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(tokenizer.encode(PROMPT))
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0))


@pytest.fixture(scope="module")
def built_for_genai():
    """Its builder needs a newer transformers than optimum allows."""
    newer = exported("transformers", "pip", "install", "--quiet", "transformers>=5", "--target")
    builder = "onnxruntime_genai.models.builder", "-m", SMOL, "-p", "fp32", "-e", "cpu"
    options = "-c", CACHE / "hub", "--extra_options", "hf_token=false", "-o"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", newer, prepend=os.pathsep)
        return exported("SmolLM2-genai", *builder, *options)


@pytest.mark.parametrize(
    "name, shares_buffers",
    [("VulkanExecutionProvider", True), *(("WebGpuExecutionProvider", x) for x in (True, False))],
)
def test_onnxruntime_genai(built_for_genai, name, shares_buffers):
    folder = built_for_genai
    ours, calls, refusals = clients.call("plain", generate_with_genai, folder, name, shares_buffers)
    assert calls and not refusals
    assert ours == clients.call("plain", generate_with_genai, folder, None, shares_buffers)[0]
    assert "Paris" in ours
