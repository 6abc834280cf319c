"""`io_binding` and `OrtValue`, and that a plain `run` pays nothing for them."""

import gc
from collections import Counter

import numpy as np
import pytest

import onnx2gpu
from onnx2gpu.provider import memory
from tests.oracle import onnxruntime
from tests.provider.sessions import model, normal, session

STEP = model("""
step (float[n, 2048] past, float[1, 2048] token) => (float[m, 2048] cache, float total) {
    cache = Concat<axis = 0>(past, token)
    total = ReduceSum<keepdims = 0>(cache)
}""")
DOUBLE = model("g (float[2048] x) => (float[2048] y) { y = Add(x, x) }")


@pytest.fixture
def copies(monkeypatch):
    """Counts the uploads and the downloads of whole caches."""
    counts, upload, download = Counter(), onnx2gpu.Session.upload, onnx2gpu.DeviceArray.numpy

    def counted_upload(self, name, value):
        counts["up"] += 1
        return upload(self, name, value)

    def counted_download(self):
        counts["down"] += self.size > 1
        return download(self)

    monkeypatch.setattr(onnx2gpu.Session, "upload", counted_upload)
    monkeypatch.setattr(onnx2gpu.DeviceArray, "numpy", counted_download)
    return counts


def on_device(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, "gpu")


def test_a_growing_cache_stays_on_the_device(copies):
    step = session(STEP)
    token = np.ones((1, 2048), np.float32)
    binding = step.io_binding()
    binding.bind_ortvalue_input("token", on_device(token))
    binding.bind_cpu_input("past", token[:0])
    token[...] = 0  # It has been copied.
    for length in range(1, 4):
        binding.bind_output("cache", "gpu")
        binding.bind_output("total")
        step.run_with_iobinding(binding)
        cache, total = binding.get_outputs()
        binding.bind_ortvalue_input("past", cache)
        assert total.numpy() == length * 2048
    assert +copies == {"up": 1}
    np.testing.assert_array_equal(cache.numpy(), np.ones((3, 2048), np.float32), strict=True)


def test_a_plain_run_stays_off_the_device_and_holds_nothing(copies):
    double, x = session(DOUBLE), normal(2048)
    gc.collect()
    held = len(memory._blocks)
    np.testing.assert_array_equal(double.run(None, {"x": x})[0], 2 * x)
    assert not +copies and len(memory._blocks) == held


def test_one_value_may_be_both_input_and_output_and_pass_between_sessions(copies):
    sessions, x = [session(DOUBLE), session(DOUBLE)], normal(2048)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type([2048], np.float32, "gpu")
    value.update_inplace(x)
    for double in sessions:
        binding = double.io_binding()
        binding.bind_input("x", "gpu", 0, np.float32, [2048], value.data_ptr())
        binding.bind_ortvalue_output("y", value)
        double.run_with_iobinding(binding)
    assert +copies == {"up": 1}
    del sessions, double, binding
    np.testing.assert_array_equal(value.numpy(), 4 * x)


def test_an_input_that_outlives_its_run_on_the_device_is_copied():
    through = session(model("g (float[8] x) => (float[8] x, float[8] y) { y = Neg(x) }"))
    x, core = normal(8), onnxruntime.capi._pybind_state
    feeds, results = core.OrtValueVector(), core.OrtValueVector()
    feeds.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(x)._get_c_value())
    devices = [onnxruntime.OrtDevice.make("gpu", 0)._get_c_device()] * 2
    through.run_with_ortvaluevector(
        onnxruntime.RunOptions(), ["x"], feeds, ["x", "y"], results, devices
    )
    x[...] = 0
    np.testing.assert_array_equal(results[0].numpy(), normal(8))
    np.testing.assert_array_equal(results[1].numpy(), -normal(8))


def test_made_up_memory_behaves_as_real_memory():
    random, real = np.random.default_rng(0), np.zeros(64, np.uint8)
    base = memory.allocate(0, len(real))
    for _ in range(300):
        start, end = sorted(2 * random.choice(33, 2, replace=False))
        dtype = np.dtype(random.choice(["u1", "u2"]))
        span = real[start:end].view(dtype)
        if random.random() < 0.5:
            span[...] = random.integers(256, size=span.shape)
            memory.write(base + int(start), span.copy())
        else:
            got = memory.read(base + int(start), span.shape, dtype)
            np.testing.assert_array_equal(got, span, strict=True)
    memory.free(0, base)
    with pytest.raises(onnx2gpu.InputError, match="has been freed"):
        memory.read(base, (1,), real.dtype)
