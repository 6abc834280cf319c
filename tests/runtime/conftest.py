import pytest

from onnx2gpu_runtime import discovery
from onnx2gpu_runtime.device import Device, open_device
from onnx2gpu_runtime.memory import Place


@pytest.fixture
def device():
    return open_device()


@pytest.fixture
def own_device():
    """A logical device that no other test has used."""
    return Device(*discovery.adapters()[0])


@pytest.fixture(params=["mapped", "staged"])
def either_device(request, own_device):
    """A device as it is, and as if the host could not map its memory."""
    if request.param == "staged":
        allocator = own_device.allocator
        allocator.maps_uploads = False
        allocator._types[Place.UPLOAD] = allocator._types[Place.DEVICE]
    return own_device
