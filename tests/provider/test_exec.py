"""`onnx2gpu exec` where ONNX Runtime is installed."""

import os
import subprocess
import sys

import pytest

from tests.provider.sessions import CPU, VULKAN, model

PROGRAM = """
import importlib.util, os, subprocess, sys

assert "onnxruntime" not in sys.modules and sys.own_sitecustomize_ran
assert importlib.util.find_spec("onnxruntime").submodule_search_locations
import numpy, onnxruntime, onnxruntime.tools

assert onnxruntime.get_available_providers()[0] == "VulkanExecutionProvider"
opened = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
print(*opened.get_providers(), os.environ["ONNX2GPU_PRECISION"], *sys.argv[1:], flush=True)
assert opened.run(None, {"x": numpy.array(2, "f4")}) == [-2]
if sys.argv[1:] != ["child"]:
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    print(*onnxruntime.InferenceSession("model.onnx", options).get_providers(), flush=True)
    subprocess.run([sys.executable, __file__, "child"], check=True)
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("script.py", marks=pytest.mark.slow),
        pytest.param("command", marks=pytest.mark.skipif(os.name == "nt", reason="needs a shell")),
    ],
)
def test_the_provider_comes_first_in_the_program_and_its_children(program, tmp_path, monkeypatch):
    negation = model("g (float x) => (float y) { y = Neg(x) }")
    (tmp_path / "model.onnx").write_bytes(negation.SerializeToString())
    (tmp_path / "script.py").write_text(PROGRAM)
    (folder := tmp_path / "bin").mkdir()
    (folder / "sitecustomize.py").write_text("import sys; sys.own_sitecustomize_ran = True")
    (folder / "command").write_text(f'#!/bin/sh\nexec "{sys.executable}" script.py "$@"\n')
    (folder / "command").chmod(0o755)
    for variable in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(variable, str(folder), prepend=os.pathsep)

    command = [sys.executable, "-m", "onnx2gpu", "exec", "--precision", "fp16", program, "--help"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 7, result.stderr
    first = f"{VULKAN} {CPU} fp16"
    assert result.stdout.splitlines() == [f"{first} --help", CPU, f"{first} child"]
    assert "saves its optimised model" in result.stderr and (tmp_path / "optimised.onnx").exists()
