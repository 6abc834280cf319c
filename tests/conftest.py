import pytest

pytest.register_assert_rewrite("tests.oracle")

from onnx2gpu_runtime.devices.device import open_device  # noqa: E402
from onnx2gpu_runtime.memory.allocator import MemoryUsage  # noqa: E402
from tests.oracle import CONFIGURATIONS  # noqa: E402


@pytest.fixture(autouse=True)
def _poison(monkeypatch):
    """Fill new device memory with rubbish, so that reading what was never written shows."""
    monkeypatch.setenv("ONNX2GPU_POISON", "1")


@pytest.fixture
def precision(request, monkeypatch):
    """Shrink the device to a configuration, and give the precision to open Sessions with."""
    configuration, device = CONFIGURATIONS[request.param], open_device()
    monkeypatch.setattr(device, "capabilities", configuration.applied_to(device.capabilities))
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
