"""Float32 products on matrices assume that their sums are finite, and are done again if not."""

import numpy as np
import pytest

from onnx2gpu.codegen.kernels import matmul
from onnx2gpu.graph.speculation import FINITE, may_assume
from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.rules import projection
from tests.oracle import check, const, knows_layouts, node, normal
from tests.test_joint_kernels import conv, expanded
from tests.text_models import segments


@pytest.fixture(autouse=True)
def _also_in_half(monkeypatch):
    """Few devices have the bfloat16 matrices that it is meant for."""
    if not knows_layouts():
        pytest.skip("the device has no known fragment layouts")
    usual = matmul.tile_parameters

    def assuming(spec, source, *arguments):
        source.enable_reports()
        return usual(spec, source, *arguments) | {"assumes_finite": may_assume(FINITE)}

    monkeypatch.setattr(matmul, "tile_parameters", assuming)


@pytest.mark.slow
@pytest.mark.parametrize(("value", "plans"), [(1, 1), (np.inf, 2), (np.nan, 2)])
def test_only_what_is_not_finite_needs_another_plan(value, plans):
    x = np.ones((19, 40), np.float32)
    x[18, 39] = value
    session = check(node("MatMul", x, const(normal(40, 21))), precision="fp16")
    assert len(segments(session).kept()) == plans


@pytest.mark.slow
def test_a_projection_does_not_multiply_the_padding_of_a_maximum(monkeypatch):
    for module in (patch_costs, projection):
        monkeypatch.setattr(module, "WORTHWHILE", np.inf)
    pooled = node("MaxPool", expanded(1, 8, 3, 3, channels=8), kernel_shape=[3, 3], pads=[1] * 4)
    (variant,) = segments(check(conv(pooled, 8, 8), precision="fp16")).kept()
    assert len(variant.plan.dispatches) == 1
