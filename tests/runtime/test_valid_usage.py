from pathlib import Path

import pytest

from tests.validation import run_pytest

HERE = Path(__file__).parent
FAULTY = """
from onnx2gpu_runtime.device import open_device
from onnx2gpu_runtime.workspace import Workspace
from tests.runtime.plans import chain, extents, program, ramp

def test_faulty():
    adder = program(open_device(), chain(barrier={barrier}))
    Workspace(open_device()).run(adder, extents(adder.plan, (8,), [{count}] * 2), [ramp(8)])
"""


def test_the_layers_have_nothing_to_say():
    names = ["test_workspace.py", "test_device_arrays.py", "test_programs.py"]
    result = run_pytest(*(HERE / name for name in names))
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("barrier", "count", "options", "message"),
    [(False, 8, [], "READ_AFTER_WRITE"), (True, 9, ["--gpu-assisted"], "out of bounds")],
)
def test_the_layers_notice_faults(tmp_path, barrier, count, options, message):
    path = tmp_path / "test_faulty.py"
    path.write_text(FAULTY.format(barrier=barrier, count=count))
    result = run_pytest(*options, path)
    assert result.returncode == 1 and message in result.stdout, result.stdout
