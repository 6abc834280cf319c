import pytest

from onnx2gpu_runtime.devices.device import open_device


@pytest.fixture
def device():
    return open_device()
