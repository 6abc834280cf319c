import pytest

pytest.register_assert_rewrite("tests.oracle")

from onnx2gpu_runtime.device import open_device  # noqa: E402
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
