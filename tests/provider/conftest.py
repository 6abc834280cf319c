import pytest

from onnx2gpu.provider import partition


@pytest.fixture
def free_copies(monkeypatch):
    """Take every island, however little work it has."""
    monkeypatch.setattr(partition, "CALL_COST", 0)
    monkeypatch.setattr(partition, "COPY_COST", 0)
