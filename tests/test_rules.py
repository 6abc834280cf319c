"""Which kernels the fusion rules merge. None of this needs a device."""

import numpy as np
import pytest

from tests.oracle import const, node, normal, uniform
from tests.planning import kernels_of


def convolution(x, inputs, outputs):
    return node("Conv", x, const(normal(outputs, inputs, 1, 1)))


def pooled(x):
    return node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)


def scattered(**attributes):
    targets = uniform(0, 50, 300, dtype=np.int64)
    return node("ScatterElements", normal(50), targets, normal(300), **attributes)


FEATURES = convolution(normal(1, 16, 14, 14), 16, 32)
SUMS = node("ReduceSum", normal(7, 5), [1])
RULES = {
    "patch": ([pooled(FEATURES)], ["patch"]),
    "patch-with-another-reader": ([pooled(FEATURES), FEATURES], ["matmul", "window"]),
    "small-sums": ([node("ReduceMax", node("Tanh", SUMS))], ["reduce"]),
    "large-sums": (
        [node("ReduceMax", node("Tanh", node("ReduceSum", normal(70, 5000), [1])))],
        ["reduce", "reduce"],
    ),
    "scatter-totals": ([scattered(reduction="add")], ["sort", "overwrite totals"]),
}


@pytest.mark.parametrize(("results", "families"), RULES.values(), ids=RULES)
def test_the_kernels_of(results, families):
    kernels = [kernel.family for kernel in kernels_of(*results)]
    assert [family for family in kernels if family != "elementwise"] == families
