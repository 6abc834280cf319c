import numpy as np
import pytest

from tests.oracle import (
    booleans,
    case,
    check,
    check_refused,
    configurations,
    formula,
    node,
    normal,
    reference,
    table,
    uniform,
)

END = 2**63 - 1
OPEN = [{"n": 2, "t": 9}, {"n": 3, "t": 20}, {"n": 1, "t": 4}]
X = normal("n", 6, "t")


def indices(limit, *shape, dtype=np.int64):
    return uniform(-limit, limit, *shape, dtype=dtype)


COMMON = {
    "transpose": case(node("Transpose", X), node("Transpose", X, perm=[0, 2, 1]), sizes=OPEN),
    "concat": case(node("Concat", X, normal("n", 1, "t"), X, axis=-2), sizes=OPEN),
    "concat-many": node("Concat", *(normal(2, length) for length in range(9)), axis=1),
    "gather": case(node("Gather", X, indices(6, 2, 3, dtype=np.int32), axis=1), sizes=OPEN),
    "pad": case(node("Pad", X, [0, 1, 2, 0, 2, -1], normal()), sizes=OPEN),
}

ROWS = {
    "int64-moves": node("Transpose", node("Gather", indices(2**62, 5, 3), indices(5, 4))),
    "tile": case(node("Tile", X, [2, 1, 3]), sizes=OPEN),
    "tile-to-nothing": node("Tile", normal(2, 3), np.int64([0, 2])),
    "concat-bool": node("Concat", booleans(3, 3), booleans(3, 2), axis=1),
    "split": node("Split", normal(2, 7), np.int64([3, 0, 4]), axis=1, outputs=3),
    "split-unevenly": case(node("Split", X, axis=2, num_outputs=2, outputs=2), sizes=OPEN),
    "split-attribute": case(node("Split", normal(5, 2), split=[1, 4], outputs=2), opset=11),
    "slice": case(
        node("Slice", X, [1, -3], [END, -1], [1, 2]),
        node("Slice", X, [-1], [-END], [2], [-2]),
        node("Slice", X, [5], [12], [-1], [3]),
        node("Slice", X, [END], [-END - 1], [1], [-1]),
        sizes=OPEN,
    ),
    "slice-by-a-length": case(
        node("Slice", normal(32, 3), [0], node("Shape", X, start=2)), sizes=OPEN
    ),
    "slice-at-run-time": node("Slice", normal(9, 9), *np.int32([[1, 7], [8, 0], [0, 1], [2, -3]])),
    "slice-attributes": case(node("Slice", normal(5, 6), starts=[1, -4], ends=[99, -1]), opset=9),
    **{
        f"pad-{mode}": case(node("Pad", X, [1, 3, 2, 0], None, [1, -1], mode=mode), sizes=OPEN)
        for mode in ("reflect", "edge", "wrap")
    },
    "pad-and-crop": node("Pad", normal(6, 7), [-1, 2, 2, -2], mode="reflect"),
    "pad-empty": node("Pad", normal(0, 2), np.int64([1, 0, 1, 1]), 7.0),
    "pad-attributes": case(node("Pad", normal(2, 3), pads=[0, 1, 2, 0], value=1.5), opset=10),
    "depth-to-space": case(
        *(
            node("DepthToSpace", normal("n", 12, 3, "t"), blocksize=2, mode=m)
            for m in ("DCR", "CRD")
        ),
        sizes=OPEN,
    ),
    "space-to-depth": node("SpaceToDepth", normal(2, 2, 6, 9), blocksize=3),
    "space-to-depth-crd": case(
        node("SpaceToDepth", normal(2, 2, 6, 4), blocksize=2, mode="CRD"),
        opset=28,
        oracle=reference,
    ),
    "reverse-sequence": case(
        node("ReverseSequence", normal(5, 3, 2), np.int64([1, 5, 3])),
        node("ReverseSequence", normal(2, 4), np.int64([4, 2]), batch_axis=0, time_axis=1),
    ),
    "gather-one": case(node("Gather", X, -1, axis=2), node("Gather", X, np.int32(0)), sizes=OPEN),
    "gather-elements": node("GatherElements", normal(4, 5, 3), indices(5, 2, 7, 3), axis=1),
    "gather-nd": case(
        node("GatherND", normal(4, 5, 3), indices(4, 6, 2)),
        node("GatherND", normal(2, 5, 3, 2), indices(3, 2, 4, 2), batch_dims=1),
    ),
}


@configurations("fp32", "fp16", "no-64-bits", "small-limits")
@table(COMMON)
def test_common_movement(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_movement(row):
    row.check()


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_may_be_longer_than_its_axis(mode):
    padded = formula(lambda x: np.pad(x, [(2, 1), (7, 9)], mode))
    check(node("Pad", normal(1, 3), [2, 7, 1, 9], mode=mode), oracle=padded)


def test_bad_movement_is_refused():
    check_refused(node("Gather", normal(3), np.int64([3])), "out of range")
    check_refused(node("Slice", normal(3), [0], [2], [0], [0]), "step is zero")
    check_refused(node("Split", normal(5), [2, 2], outputs=2), "cannot split")
    check_refused(node("Pad", normal(5), [1, 1], mode="mirror"), "mode is 'mirror'")
    check_refused(node("Concat", normal(2, 3), normal(3, 2), axis=0), "cannot join")
