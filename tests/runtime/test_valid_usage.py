from pathlib import Path

import pytest

from tests.systems import needs_layers
from tests.validation import run_pytest

pytestmark = needs_layers
HERE = Path(__file__).parent
FAULTY = """
from onnx2gpu_runtime.devices.device import open_device
from onnx2gpu_runtime.running.workspace import Workspace
from tests.runtime.plans import chain, extents, program, ramp

def test_faulty():
    adder = program(open_device(), chain(barrier={barrier}))
    Workspace(open_device()).run(adder, extents(adder.plan, (8,), [{count}] * 2), [ramp(8)])
"""


def test_the_layers_have_nothing_to_say():
    names = ["test_workspace.py", "test_device_arrays.py", "test_programs.py", "test_lending.py"]
    new_shapes = "tests/test_changing_shapes.py::test_new_shapes_need_no_plan_and_no_pipeline"
    result = run_pytest(*(HERE / name for name in names), new_shapes)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("precision_name", ["fp16", pytest.param("fp32", marks=pytest.mark.slow)])
def test_the_layers_accept_generated_kernels(precision_name):
    convolutions = ["stem", "grouped", "open", "open-depthwise", "transposed", "batches"]
    reductions = ["rows", "columns", "one-long-axis", "softmax"]
    operators = [
        *(f"test_convolution.py::test_on_each_product_path[{row}-{{}}]" for row in convolutions),
        *(f"test_reductions.py::test_reduction_kernels[{row}-{{}}]" for row in reductions),
    ]
    result = run_pytest(*(f"tests/operators/{test.format(precision_name)}" for test in operators))
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_the_layers_accept_the_paths_of_other_gpus():
    result = run_pytest("tests/test_other_gpus.py", "-m=not slow", "-k=not other_subgroup_sizes")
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
