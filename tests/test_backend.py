import subprocess
import sys

import numpy as np
import pytest
from onnx import helper
from onnx.backend import base

import onnx2gpu
from tests.text_models import assert_same, floats, parse

MODEL = parse("main (float[n] a, float[n] b) => (float[n] y) { y = Sub (a, b) }")


def test_a_prepared_model_takes_lists_and_dicts():
    prepared, a, b = onnx2gpu.backend.prepare(MODEL), floats(3), floats(3, seed=1)
    assert isinstance(prepared, base.BackendRep)
    assert_same(prepared.run([a, b])[0], a - b)
    assert_same(prepared.run({"b": b, "a": a})["y"], a - b)
    assert_same(onnx2gpu.backend.run_model(MODEL, (a, b), "VULKAN:0").y, a - b)
    with pytest.raises(onnx2gpu.InputError, match=r"1 inputs for \['a', 'b'\]"):
        prepared.run(a)


def test_one_node_in_a_chosen_opset():
    x = floats(2, 3)
    (best,) = onnx2gpu.backend.run_node(helper.make_node("ArgMax", ["x"], ["y"], keepdims=0), [x])
    assert_same(best, x.argmax(0))
    old = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[1])
    assert_same(onnx2gpu.backend.run_node(old, x, opset_version=11)[0], np.expand_dims(x, 1))


def test_what_is_supported():
    backend = onnx2gpu.backend
    strings = parse("main (string[2] a) => (string[2] y) { y = StringConcat (a, a) }")
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(strings)
    assert [backend.supports_device(name) for name in ("CPU", "CUDA")] == [True, False]
    with pytest.raises(onnx2gpu.InputError, match="'CUDA'"):
        backend.prepare(MODEL, "CUDA")


def test_onnx_is_imported_only_when_the_backend_is_used():
    code = "import sys, onnx2gpu; assert 'onnx' not in sys.modules; onnx2gpu.backend.prepare"
    subprocess.run([sys.executable, "-c", code], check=True)
