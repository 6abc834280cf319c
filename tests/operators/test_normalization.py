import numpy as np

from tests.oracle import (
    case,
    check_refused,
    configurations,
    const,
    node,
    normal,
    reference,
    table,
    uniform,
)

OPEN = [{"n": 2, "w": 9}, {"n": 1, "w": 40}]
IMAGE = normal("n", 6, 5, "w")
TOKENS = normal("n", "w", 48)


def statistics(*shape):
    return [normal(*shape), normal(*shape), normal(*shape), uniform(0.5, 2, *shape)]


COMMON = {
    "batch": case(node("BatchNormalization", IMAGE, *map(const, statistics(6))), sizes=OPEN),
    "instance": case(node("InstanceNormalization", IMAGE, normal(6), normal(6)), sizes=OPEN),
    "group": case(
        node("GroupNormalization", IMAGE, normal(6), normal(6), num_groups=2), sizes=OPEN
    ),
    "layer": case(node("LayerNormalization", TOKENS, normal(48), const(normal(48))), sizes=OPEN),
    "rms": case(node("RMSNormalization", TOKENS, const(normal(48))), opset=23, sizes=OPEN),
}

ROWS = {
    "batch-of-rows": node("BatchNormalization", normal(4, 3), *statistics(3), epsilon=0.1),
    "batch-training": node(
        "BatchNormalization", normal(4, 3, 5), *statistics(3), training_mode=1, outputs=3
    ),
    "batch-not-spatial": case(
        node("BatchNormalization", normal(4, 3, 5), *statistics(3, 5), spatial=0), opset=7
    ),
    "batch-float16": case(
        node("BatchNormalization", normal(2, 3, 4, dtype=np.float16), *map(const, statistics(3))),
        oracle=reference,
    ),
    "group-scales": case(
        node("GroupNormalization", normal(2, 6, 7), normal(3), normal(3), num_groups=3), opset=18
    ),
    "layer-statistics": node(
        "LayerNormalization", normal(2, 3, 4, 5), normal(4, 5), axis=2, outputs=3
    ),
    "layer-float16-outliers": node(
        "LayerNormalization", normal(3, 64, dtype=np.float16, scale=900), np.ones(64, np.float16)
    ),
    "layer-unaligned": case(
        node("LayerNormalization", normal("n", 197), normal(197)),
        node("Softmax", normal("n", "w", dtype=np.float16)),
        sizes=[{"n": 3, "w": 300}, {"n": 2, "w": 513}],
    ),
    "mean-variance": case(node("MeanVarianceNormalization", IMAGE), sizes=OPEN),
    "lp": case(
        node("LpNormalization", normal(3, 4), p=1, axis=0), node("LpNormalization", normal(5))
    ),
    "lp-of-zeros": node("LpNormalization", np.float32([[0, 0], [3, 4]])),
    "lrn": case(node("LRN", IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0), sizes=OPEN),
    "lrn-even": case(node("LRN", normal(5, 5, 2, 2), size=4, alpha=0.5), oracle=reference),
}


@configurations("fp32", "fp16", "no-subgroups")
@table(COMMON)
def test_common_normalization(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_normalization(row):
    row.check()


def test_groups_must_divide_the_channels():
    norm = node("GroupNormalization", normal(1, 5, 2), normal(5), normal(5), num_groups=2)
    check_refused(norm, "5 channels do not form 2 groups")
