import pytest

pytest.register_assert_rewrite("tests.oracle")

from onnx2gpu.execution.segment_compiler import SegmentCompiler  # noqa: E402
from onnx2gpu.execution.store import SegmentStore  # noqa: E402
from onnx2gpu_runtime.devices.device import open_device  # noqa: E402
from onnx2gpu_runtime.errors import UnsupportedError  # noqa: E402
from onnx2gpu_runtime.memory.allocator import MemoryUsage  # noqa: E402
from tests.bfloat16_matrices import in_limbs  # noqa: E402
from tests.oracle import CONFIGURATIONS  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip what needs a 64-bit type that the device at hand lacks."""
    try:
        return (yield)
    except UnsupportedError as error:
        real = open_device().info.capabilities
        for words, present in ("no float64", real.float64), ("64-bit integers", real.int64):
            if words in str(error) and not present:
                pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def _poison(monkeypatch):
    """Fill new device memory with rubbish, so that reading what was never written shows."""
    monkeypatch.setenv("ONNX2GPU_POISON", "1")


@pytest.fixture(autouse=True)
def _fresh_plans(request, monkeypatch):
    """Tests steer the planner, so none reads a stored plan. Each runs as if it had been stored."""
    if "stored_plans" in request.fixturenames:
        return
    load = SegmentCompiler._load

    def load_from_bytes(compiler, segment):
        codec = compiler._store._codec
        return load(compiler, codec.decode(codec.encode(segment)))

    monkeypatch.setattr(SegmentStore, "find", lambda *_: None)
    monkeypatch.setattr(SegmentStore, "save", lambda *_: None)
    monkeypatch.setattr(SegmentCompiler, "_load", load_from_bytes)


@pytest.fixture
def stored_plans(monkeypatch, tmp_path):
    """The folder of an empty cache's plans, which sessions store and find as they do for users."""
    open_device()
    monkeypatch.setenv("ONNX2GPU_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans"


@pytest.fixture
def precision(request, monkeypatch):
    """Shrink the device to a configuration, and give the precision to open Sessions with."""
    configuration, device = CONFIGURATIONS[request.param], open_device()
    capabilities = configuration.applied_to(device.capabilities)
    if configuration.uses_limbs:
        capabilities = in_limbs(monkeypatch, capabilities)
    monkeypatch.setattr(device, "capabilities", capabilities)
    return configuration.precision


@pytest.fixture
def own_device(monkeypatch):
    """A logical device that no other test has used, which new Sessions open on."""
    monkeypatch.setattr("onnx2gpu_runtime.devices.device._open", {})
    return open_device()


@pytest.fixture(params=["mapped", "staged"])
def either_device(request, own_device):
    """A device as it is, and as if it could neither be mapped nor import the host's memory."""
    if request.param == "staged":
        allocator = own_device.allocator
        allocator.maps_uploads = own_device.imports_pages = False
        allocator._types[MemoryUsage.UPLOAD] = allocator._types[MemoryUsage.DEVICE]
    return own_device
