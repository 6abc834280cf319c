"""Small models with known outputs, each reproducing a kind of fault reported of other engines.

The folders have ONNX's test-data layout. The outputs are ONNX Runtime's, checked against
`onnx.reference`; where the two disagree, the specification decided.
"""

from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

import onnx2gpu
from tests.oracle import assert_close

CASES = Path(__file__).parent / "cases"
NAMES = sorted(model.parent.name for model in CASES.glob("*/model.onnx"))
BEYOND_HALF_RANGE = [
    "activations_large_inputs",
    "layernorm_decomposed_outliers",
    "reduce_huge_axis",
    "softmax_masks",
]


def tensors(folder, kind):
    count = len(list(folder.glob(f"{kind}_*.pb")))
    paths = (folder / f"{kind}_{index}.pb" for index in range(count))
    return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def check_case(name, precision=None):
    """The data sets run in order on one Session."""
    session = onnx2gpu.Session(CASES / name / "model.onnx", precision=precision)
    names = [port.name for port in session.get_inputs()]
    folders = sorted((CASES / name).glob("test_data_set_*"))
    assert folders
    for folder in folders:
        outputs = session.run(None, dict(zip(names, tensors(folder, "input"), strict=True)))
        for got, want in zip(outputs, tensors(folder, "output"), strict=True):
            assert_close(got, want, precision)


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    check_case(name)


@pytest.mark.parametrize("name", BEYOND_HALF_RANGE + [n for n in NAMES if n.startswith("conv")])
def test_case_in_half_precision(name):
    check_case(name, "fp16")
