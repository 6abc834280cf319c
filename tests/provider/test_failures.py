"""A fault reaches the caller as an error, and never moves a session to the CPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import onnx2gpu
from onnx2gpu import provider
from onnx2gpu.provider import ep
from tests.oracle import onnxruntime
from tests.provider.sessions import VULKAN, errors, model, normal, parts, session

GATHER = model("g (float[4] x, int64[16] i) => (float[16] y) { y = Gather(x, i) }")
FEED = {"x": normal(4), "i": np.arange(16) % 4}


def failing(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.mark.parametrize(
    "options, kind, message",
    [
        ({"precision": "fp8"}, "InvalidArgument", "precision must be"),
        ({"colour": "red"}, "InvalidArgument", "not \\['colour'\\]"),
        ({"device": 99}, "Fail", "there is no device 99"),
        ({"device_id": 7}, "Fail", "there is no device 7"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(getattr(errors, kind), match=message):
        session(GATHER, **options)


def test_options_and_their_defaults_reach_the_session(monkeypatch):
    opened = []

    def recorded(*arguments):
        opened.append(arguments[1:])
        return onnx2gpu.Session(*arguments)

    monkeypatch.setattr(ep, "Session", recorded)
    monkeypatch.setenv("ONNX2GPU_PRECISION", "fp16")
    session(GATHER, device_id=0, tune=True)
    settings = onnxruntime.SessionOptions()
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == provider.get_ep_name()]
    settings.add_provider_for_devices(devices, {"precision": "fp32"})
    onnxruntime.InferenceSession(GATHER.SerializeToString(), settings)
    assert opened == [(0, "fp16", True), (None, "fp32", False)]


def test_a_fault_in_claiming_nodes(monkeypatch):
    monkeypatch.setattr(ep, "Partition", failing(RuntimeError("a bug")))
    with pytest.raises(errors.Fail, match="a bug"):
        session(GATHER)


@pytest.mark.parametrize("kind", [onnx2gpu.DeviceError, onnx2gpu.UnsupportedError, MemoryError])
def test_a_fault_in_running(monkeypatch, kind):
    gather = session(GATHER)
    monkeypatch.setattr(onnx2gpu.Session, "run", failing(kind("the cause")))
    with pytest.raises((errors.Fail, errors.NotImplemented), match="the cause"):
        gather.run(None, FEED)
    assert gather.get_providers()[0] == VULKAN and parts(gather) == [["Gather"]]


def test_bad_input_leaves_the_session_usable():
    gather = session(GATHER)
    with pytest.raises(errors.InvalidArgument, match="index 4 is out of range"):
        gather.run(None, FEED | {"i": np.full(16, 4)})
    np.testing.assert_array_equal(gather.run(None, FEED)[0], FEED["x"][FEED["i"]])


@pytest.mark.parametrize("runtime", [None, SimpleNamespace(__name__="o", __version__="1.24.4")])
def test_a_missing_or_old_runtime(monkeypatch, runtime):
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    with pytest.raises(onnx2gpu.UnsupportedError, match=r"needs onnxruntime 1\.25 or later"):
        provider.register()
