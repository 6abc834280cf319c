import numpy as np
import pytest

from tests.oracle import case, check, check_refused, const, node, normal, reference, table, uniform


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside(mode, padding_mode):
    x, grid = normal(2, 3, 5, 4), uniform(-3, 3, 2, 6, 7, 2)
    options = {"mode": mode, "padding_mode": padding_mode}
    check(*(node("GridSample", x, grid, align_corners=align, **options) for align in (0, 1)))


def regions(**attributes):
    boxes = np.float32([[1, 2, 17, 12], [-4, -3, 6, 30], [5, 5, 5.5, 5.2], [3, 1, 3, 9]])
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return node("RoiAlign", normal(2, 3, 8, 9), boxes, np.int64([0, 1, 1, 0]), **sizes | attributes)


SAMPLES = {
    "grid-1d": case(
        node("GridSample", normal(2, 3, 7), uniform(-1.2, 1.2, 2, 9, 1), mode="cubic"),
        oracle=reference,
    ),
    "grid-open": case(
        node("GridSample", normal(1, 2, "h", 4), normal(1, "h", 3, 2), padding_mode="reflection"),
        sizes=[{"h": 3}, {"h": 8}, {"h": 1}],
    ),
    "grid-opset-16": case(
        node("GridSample", normal(1, 2, 3, 4), normal(1, 2, 3, 2), mode="bilinear"), opset=16
    ),
    "regions-adaptive": case(regions(), opset=16),
    "regions-max": case(regions(mode="max"), opset=16),
    "regions-opset-10": case(regions(sampling_ratio=2), opset=10),
    "no-regions": case(node("RoiAlign", normal(1, 2, 4, 4), normal(0, 4), np.int64([])), opset=16),
    "affine-one-row": case(
        node("AffineGrid", normal(2, 2, 3), [2, 1, 1, 4], align_corners=1), oracle=reference
    ),
    "deform": node(
        "DeformConv",
        *(normal(2, 8, 7, 6), const(normal(6, 4, 3, 2)), normal(2, 48, 4, 5, scale=2)),
        *(const(normal(6)), uniform(0, 1, 2, 24, 4, 5)),
        group=2,
        offset_group=4,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 1, 1],
    ),
    "col2im": node(
        "Col2Im",
        *(normal(2, 18, 12), [7, 8], [3, 2]),
        strides=[2, 3],
        dilations=[1, 2],
        pads=[1, 0, 1, 1],
    ),
}


@table(SAMPLES)
def test_sampling(row):
    row.check()


def test_refusals():
    check_refused(node("GridSample", normal(1, 2, 3, 3), normal(1, 2, 2, 3)), "does not fit")
    huge = np.float32([[0, 0, 1e9, 1e9]])
    check_refused(node("RoiAlign", normal(1, 1, 4, 4), huge, np.int64([0])), "samples wide")


def test_max_roi_pool_inside_across_and_beyond_the_edge():
    rois = np.float32([[0, 0, 0, 13, 9], [1, 3, 5, 4, 5], [1, -5, 7, 30, 30], [0, 40, 40, 50, 50]])
    pooled = node("MaxRoiPool", normal(2, 3, 7, 9), rois, pooled_shape=[2, 3], spatial_scale=0.5)
    check(pooled, opset=21)


def test_grid_sample_as_exported_before_opset_16():
    x, grid = normal(2, 3, 5, 4), uniform(-1, 1, 2, 6, 7, 2)
    check(node("com.microsoft.GridSample", x, grid, mode="bilinear"), opset=12)
