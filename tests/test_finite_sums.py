"""Float32 products on matrices assume that their sums are finite, and are done again if not."""

import numpy as np
import pytest

from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.rules import projection
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import check, configurations, const, knows_layouts, node, normal
from tests.test_joint_kernels import conv, expanded
from tests.text_models import segments


@pytest.fixture(autouse=True)
def _needs_limbs(precision):
    if not (knows_layouts() and open_device().capabilities.matrix.bfloat16):
        pytest.skip("the device multiplies float32 without matrices")


@configurations("limbs")
@pytest.mark.parametrize(("value", "plans"), [(1, 1), (np.inf, 2), (np.nan, 2)])
def test_only_what_is_not_finite_needs_another_plan(value, plans):
    x = np.ones((19, 40), np.float32)
    x[18, 39] = value
    session = check(node("MatMul", x, const(normal(40, 21))))
    assert len(segments(session).kept()) == plans


@pytest.mark.slow
@configurations("limbs")
def test_a_projection_does_not_multiply_the_padding_of_a_maximum(monkeypatch):
    for module in (patch_costs, projection):
        monkeypatch.setattr(module, "WORTHWHILE", np.inf)
    pooled = node("MaxPool", expanded(1, 8, 3, 3, channels=8), kernel_shape=[3, 3], pads=[1] * 4)
    (variant,) = segments(check(conv(pooled, 8, 8))).kept()
    assert len(variant.plan.dispatches) == 1
