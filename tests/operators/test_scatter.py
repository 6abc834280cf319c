import numpy as np
import pytest

from tests.oracle import (
    Example,
    booleans,
    case,
    check,
    check_refused,
    configurations,
    const,
    formula,
    node,
    normal,
    reference,
    table,
    uniform,
)

REDUCTIONS = ["none", "add", "mul", "max", "min"]
OPEN = [{"n": 2, "t": 9}, {"n": 3, "t": 1500}, {"n": 1, "t": 1}]


def places(length, *shape, dtype=np.int64):
    return uniform(-length, length, *shape, dtype=dtype)


def near_one(*shape, dtype=np.float32):
    return uniform(0.98, 1.02, *shape, dtype=dtype)


def reducing(operator, *operands, reductions=REDUCTIONS, **attributes):
    return [node(operator, *operands, reduction=r, **attributes) for r in reductions]


def elements(x, indices, updates, reduction="add", **attributes):
    return node("ScatterElements", x, indices, updates, reduction=reduction, **attributes)


def small(*shape, dtype=np.int32):
    return uniform(0, 100, *shape, dtype=dtype)


POOLED = node("MaxPool", normal(2, 3, 9, 9), kernel_shape=[3, 3], strides=[2, 2], outputs=2)

KERNELS = {
    r: elements(normal(3, 7), places(7, 3, 20, dtype=np.int32), normal(3, 20), r, axis=1)
    for r in ("none", "add")
}

ROWS = {
    "elements": case(
        *reducing(
            "ScatterElements", normal("n", 7), places(7, "n", "t"), near_one("n", "t"), axis=1
        ),
        sizes=OPEN,
    ),
    "part-of-the-data": elements(normal(4, 5, 6), places(5, 2, 9, 3), normal(2, 9, 3), axis=-2),
    "rows-of-a-graph": elements(
        normal(50, 6), node("Expand", places(50, 300, 1), [300, 6]), normal(300, 6)
    ),
    "one-index-for-all": elements(normal(5, 2), node("Expand", places(5, 1), [3, 2]), normal(3, 2)),
    "few-crowded-places": elements(small(3), places(3, 100_000), small(100_000)),
    "many-places": elements(small(9000, 2), places(9000, 20_000, 2), small(20_000, 2)),
    "constant-indices": case(
        *reducing("ScatterElements", normal(90), const(places(90, 30)), normal(30))
    ),
    "no-updates": case(
        elements(normal(3), places(3, 0), normal(0)), oracle=formula(lambda x, *_: x)
    ),
    "old-name": case(node("Scatter", normal(3, 3), np.int64([[1, 0, 2]]), normal(1, 3)), opset=10),
    "slices": case(
        *reducing("ScatterND", normal(4, "n", 3), places(4, "t", 1), near_one("t", "n", 3)),
        sizes=OPEN,
    ),
    "points": case(*reducing("ScatterND", normal(4, 5), places(4, 2, 9, 2), normal(2, 9))),
    "one-point": case(node("ScatterND", normal(4, 5), places(4, 2), normal()), oracle=reference),
    "into-a-shape": case(
        node("ConstantOfShape", node("ScatterND", node("Shape", normal("n", "t")), [[0]], [4])),
        sizes=OPEN,
    ),
    "unpool": node("MaxUnpool", POOLED, POOLED[1], kernel_shape=[3, 3], strides=[2, 2]),
    "unpool-to-a-shape": case(
        node("MaxUnpool", POOLED, POOLED[1], [2, 3, 10, 10], kernel_shape=[3, 3], strides=[2, 2]),
        oracle=reference,
    ),
}


@configurations()
@table(KERNELS)
def test_kernels(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_scatters(row):
    row.check()


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.float16, np.float64, np.bool_])
def test_every_type_accumulates(dtype):
    def values(length):
        return booleans(length) if dtype is np.bool_ else uniform(1, 3, length, dtype=dtype)

    def expected(x, indices, updates):
        results = tuple(x.copy() for _ in range(3))
        for ufunc, result in zip((np.add, np.multiply, np.minimum), results, strict=True):
            ufunc.at(result, indices, updates)
        return results

    operands = values(9), places(9, 30), values(30)
    results = reducing("ScatterElements", *operands, reductions=["add", "mul", "min"])
    check(*results, oracle=formula(expected))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_integer_means_round_down_and_never_overflow(dtype):
    def expected(x, indices, updates):
        groups = [[int(own), *map(int, updates[indices == i])] for i, own in enumerate(x)]
        return np.array([sum(group) // len(group) for group in groups], dtype)

    limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = (uniform(*limits, length, dtype=dtype) for length in (12, 30))
    indices = uniform(0, 10, 30, dtype=np.int64)
    check(elements(x, indices, updates, "mean"), opset=29, oracle=formula(expected))


def test_sums_of_duplicates_have_the_same_bits_every_time():
    result = elements(normal(5), places(5, 30_000), normal(30_000))
    session, feeds = check(result, tolerance=(1e-3, 1e-3)), Example(result).feeds()
    assert len({session.run(None, feeds)[0].tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (elements(normal(3), np.int64([0, 3]), normal(2), "none"), "index 3 is out of range"),
        (elements(normal(3), np.int64([-4, 0]), normal(2)), "index -4 is out of range"),
        (elements(normal(3), np.int64([2**40]), normal(1)), "out of range"),
        (node("ScatterND", normal(3, 2), np.int64([[0, 2]]), normal(1)), "index 2 is out of range"),
        (node("ScatterND", normal(3, 2), np.int64([[0]]), normal(1, 3)), "updates must be"),
        (elements(normal(3, 2), places(3, 1, 4), normal(1, 4)), "do not fit"),
        (elements(normal(3), places(3, 1), normal(1), "median"), "reduction is 'median'"),
    ],
)
def test_refusals(result, message):
    check_refused(result, message)
