import numpy as np

from tests.oracle import check_refused, node, normal, table, uniform


def suppression(*thresholds, **attributes):
    boxes, scores = uniform(0, 9, 2, 200, 4), uniform(0, 1, 2, 3, 200)
    return node("NonMaxSuppression", boxes, node("Sqrt", scores), *thresholds, **attributes)


HOST = {
    "corners": suppression([2**63 - 1], [0.3], [0.5]),
    "centres": suppression([7], [0.1], center_point_box=1),
    "nothing-passes": suppression([7], [0.5], [2.0]),
    "unique": node("Unique", uniform(0, 20, 6, 9, dtype=np.int64), sorted=0, outputs=4),
    "unique-columns": node("Unique", uniform(0, 2, 3, 30, dtype=np.int64), axis=-1, outputs=4),
    "unique-then-device": node("Neg", node("Unique", node("Round", normal(50)))),
}


@table(HOST)
def test_host(row):
    row.check()


def test_a_threshold_out_of_range_is_refused():
    check_refused(suppression([1], [1.5]), "iou_threshold")
