"""The stand-in for ONNX Runtime, and the command that runs programs on it."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2gpu
from onnx2gpu import ort
from tests.oracle import assert_close, onnxruntime

EXAMPLE = Path(__file__).parent.parent / "models" / "example.onnx"
FEED = {"x": np.load(EXAMPLE.with_name("example_input.npy"))}
VULKAN, CPU = "VulkanExecutionProvider", "CPUExecutionProvider"


class Subclass(ort.InferenceSession):
    def __init__(self, path):
        super().__init__(path, providers=[(VULKAN, {"precision": "fp16"})])
        self.label = "mine"


@pytest.mark.parametrize("source", [EXAMPLE, str(EXAMPLE), EXAMPLE.read_bytes()], ids=type)
def test_behaves_as_onnx_runtime(source):
    ours, real = (module.InferenceSession(source, providers=[CPU]) for module in (ort, onnxruntime))
    for method in ("get_inputs", "get_outputs"):
        got, want = (
            [(x.name, x.shape, x.type) for x in getattr(s, method)()] for s in (ours, real)
        )
        assert got == want
    assert ours._model_path == real._model_path
    options = ort.RunOptions()
    options.add_run_config_entry("key", "value")
    assert_close(ours.run(["y"], {"x": FEED["x"].tolist()}, options)[0], real.run([], FEED)[0])
    assert options.get_run_config_entry("key") == "value"
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        ours.run(None, {"x": np.float32(0)})
    options.terminate = True
    with pytest.raises(ort.capi.Fail, match="terminate"):
        ours.run(None, FEED, options)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_real_defaults(name):
    ours, real = vars(getattr(ort, name)()), getattr(onnxruntime, name)()
    for field in ours.keys() - {"_entries", "dimensions"}:
        assert ours[field] == getattr(getattr(real, field), "value", getattr(real, field)), field


def test_dimension_overrides():
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    session = ort.InferenceSession(EXAMPLE, options)
    assert session.get_inputs()[0].shape == [2, 3, "height", "width"]
    assert session.get_outputs()[0].shape == [2, 10]
    with pytest.raises(onnx2gpu.InputError, match="takes float32 of shape"):
        session.run(None, FEED)


def test_providers_choose_the_settings(caplog):
    session = ort.InferenceSession(EXAMPLE, None, [VULKAN, CPU], [{"precision": "fp16"}, {}])
    assert session._provider_options[VULKAN]["precision"] == "fp16"
    (half,) = session.run(None, FEED)
    session.set_providers([("CUDAExecutionProvider", {"device_id": 7})])
    assert "CUDAExecutionProvider is not available" in caplog.text
    assert session.get_providers() == session._providers == [VULKAN, CPU]
    assert session.get_provider_options()[VULKAN]["precision"] == "fp32"
    assert 0 < np.abs(session.run(None, FEED)[0] - half).max() < 1e-2


@pytest.mark.parametrize(
    ("providers", "options", "message"),
    [
        ([(VULKAN, {"precison": "fp16"})], None, "takes the options"),
        ([(VULKAN, {"precision": "int8"})], None, "precision must be"),
        ([(VULKAN, {"device": -1})], None, "device must be"),
        ([(VULKAN, {"device_id": "99"})], None, "no device 99"),
        ([(VULKAN, {"tune": "maybe"})], None, "tune must be"),
        ([VULKAN], [{}, {}], "one dict for each"),
        ([(VULKAN,)], None, "a provider is a name"),
    ],
)
def test_bad_providers(providers, options, message):
    with pytest.raises(onnx2gpu.Error, match=message):
        ort.InferenceSession(EXAMPLE, None, providers, options)


def test_subclasses_pickle():
    session = Subclass(EXAMPLE)
    restored = pickle.loads(pickle.dumps(session))
    assert (type(restored), restored.label, restored.precision) == (Subclass, "mine", "fp16")
    np.testing.assert_array_equal(restored.run(None, FEED), session.run(None, FEED))


def test_metadata():
    model = onnx.load(EXAMPLE)
    model.metadata_props.add(key="character", value="a\nb")
    session = ort.InferenceSession(model.SerializeToString())
    assert session.get_modelmeta().custom_metadata_map == {"character": "a\nb"}


def test_profiling(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(EXAMPLE, options)
    for _ in range(3):
        session.run(None, FEED)
    names = [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())]
    assert (names.count("model_run"), names.count("stem, stem_relu")) == (3, 1)
    assert session.end_profiling() == ""


def test_nothing_is_aliased_unless_asked_or_once_it_is_too_late():
    with pytest.raises(onnx2gpu.Error, match="already imported"):
        ort.install()
    assert sys.modules["onnxruntime"] is onnxruntime
    assert "alias" not in os.environ.get("PYTHONPATH", "")


PROGRAM = """
import importlib.util, multiprocessing, subprocess, sys

import onnxruntime.capi.onnxruntime_pybind11_state
from onnxruntime.capi import _pybind_state
import neighbour

def describe():
    return onnxruntime.__name__, onnxruntime.InferenceSession(sys.argv[1]).precision

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime") and _pybind_state.get_available_providers()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*describe(), *pool.apply(describe), *sys.argv[2:], flush=True)
    subprocess.run([sys.executable, "-c", "from onnxruntime.capi import Fail; print(Fail)"])
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "program",
    [["program.py"], pytest.param(["-m", "program"], marks=pytest.mark.slow)],
    ids=["script", "module"],
)
def test_exec_uses_it_where_onnx_runtime_is_too_old(program, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/onnxruntime.py").write_text("__version__ = '1.24.4'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"), prepend=os.pathsep)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    command = [sys.executable, "-m", "onnx2gpu", "exec", "--precision", "fp16", *program]
    command += [EXAMPLE, "--help", "-m"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 7, result.stderr
    assert result.stdout.splitlines() == [
        "onnx2gpu.ort fp16 onnx2gpu.ort fp16 --help -m",
        str(onnx2gpu.Error),
    ]
