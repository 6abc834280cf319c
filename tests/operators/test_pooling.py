import numpy as np

from tests.oracle import case, check_refused, configurations, node, normal, table, uniform

OPEN = [{"n": 1, "h": 9, "w": 12}, {"n": 2, "h": 14, "w": 7}, {"n": 2, "h": 4, "w": 5}]
X = normal("n", 5, "h", "w")


def pools(x, **attributes):
    return [
        node("MaxPool", x, **attributes),
        node("AveragePool", x, **attributes),
        node("AveragePool", x, count_include_pad=1, **attributes),
    ]


COMMON = {
    "halving": case(*pools(normal(1, 16, 8, 8), kernel_shape=[2, 2], strides=[2, 2])),
    "padded": case(*pools(X, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 2]), sizes=OPEN),
}

ROWS = {
    "ceil-mode": case(
        *pools(X, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1), sizes=OPEN
    ),
    "dilated": case(
        *pools(normal(1, 2, 9, 9), kernel_shape=[3, 2], dilations=[2, 3], pads=[1] * 4)
    ),
    **{
        mode: case(*pools(X, kernel_shape=[3, 4], strides=[2, 3], auto_pad=mode), sizes=OPEN)
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "1d-wide": case(*pools(normal(2, 3, 90), kernel_shape=[40], strides=[9], pads=[5, 7])),
    "3d": case(*pools(normal(1, 2, 5, 6, 7), kernel_shape=[2, 3, 2], strides=[2, 1, 3])),
    "negative-values": node("MaxPool", uniform(-9, -1, 1, 1, 4), kernel_shape=[3], pads=[1, 1]),
    "int8": node(
        "MaxPool", uniform(-128, 0, 1, 3, 5, 5, dtype=np.int8), kernel_shape=[2, 2], pads=[1] * 4
    ),
    **{
        f"indices-in-order-{order}": case(
            node("MaxPool", X, kernel_shape=[3, 2], pads=[1] * 4, storage_order=order, outputs=2),
            sizes=OPEN,
        )
        for order in (0, 1)
    },
    "indices-of-ties": node(
        "MaxPool", uniform(1, 3, 1, 2, 5, 5, dtype=np.uint8), kernel_shape=[2, 2], outputs=2
    ),
    "lp": case(
        *(
            node("LpPool", normal(1, 3, 6, 7), kernel_shape=[2, 3], pads=[1] * 4, p=p)
            for p in (1, 2, 3)
        )
    ),
}


@configurations("fp32", "fp16", "no-float16")
@table(COMMON)
def test_common_pooling(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_pooling(row):
    row.check()


def test_the_kernel_must_match_the_rank():
    check_refused(node("MaxPool", normal(1, 2, 5), kernel_shape=[2, 2]), "does not fit an input")
