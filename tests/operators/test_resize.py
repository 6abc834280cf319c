import numpy as np
import pytest

from tests.oracle import (
    case,
    check,
    check_refused,
    configurations,
    node,
    normal,
    reference,
    table,
    uniform,
)

OPEN = [{"h": 5, "w": 8}, {"h": 12, "w": 7}, {"h": 3, "w": 70}]
X = normal(1, 3, "h", "w")
SMALL = normal(1, 2, 6, 9)
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def scaled(x, *scales, **attributes):
    return node("Resize", x, None, [1.0, 1.0, *map(float, scales)], **attributes)


def sized(x, *sizes, **attributes):
    return node("Resize", x, None, None, list(sizes), axes=[2, 3], **attributes)


def cropped(mode):
    return node(
        "Resize",
        SMALL,
        np.float32([0.25, -0.25, 1, 1.25]),
        None,
        [5, 7],
        axes=[2, 3],
        mode=mode,
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=9.0,
    )


COMMON = {
    "nearest-doubling": case(scaled(X, 2, 2), sizes=OPEN),
    "linear-doubling": case(scaled(X, 2, 2, mode="linear"), sizes=OPEN),
    "linear-to-a-size": case(sized(X, 9, 11, mode="linear"), sizes=OPEN),
}

ROWS = {
    "nearest-to-another-shape": case(
        node("Resize", SMALL, None, None, node("Shape", X, start=2), axes=[2, 3]),
        sizes=[{"h": 12, "w": 18}, {"h": 24, "w": 7}, {"h": 6, "w": 9}],
    ),
    "inexact-scales": case(
        scaled(X, 0.7, 1.2345678), scaled(X, 1 / 3, 0.6, mode="linear"), sizes=OPEN
    ),
    "scales-at-run-time": node("Resize", SMALL, None, np.float32([1, 2, 1.5, 0.5])),
    "long-axis": case(
        node("Resize", np.arange(40_000, dtype=np.float32), None, None, [50_021]), tolerance=(0, 1)
    ),
    "to-one-pixel": case(
        *(sized(SMALL, 1, 4, mode="linear", coordinate_transformation_mode=t) for t in TRANSFORMS)
    ),
    "trilinear": scaled(normal(1, 2, 3, 4, 5), 2, 1.5, 0.6, mode="linear"),
    "every-axis": case(
        node("Resize", SMALL, None, None, [2, 3, 4, 5], mode="linear"), oracle=reference
    ),
    "cubic-open": case(scaled(X, 2, 0.5, mode="cubic"), sizes=OPEN),
    "cubic-inside": scaled(SMALL, 2, 0.8, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    **{
        f"antialias-{mode}": case(
            sized(X, 4, 3, mode=mode, antialias=1),
            scaled(X, 0.4, 1.5, mode=mode, antialias=1, exclude_outside=1),
            sizes=OPEN,
            oracle=reference,
        )
        for mode in ("linear", "cubic")
    },
    **{
        policy: case(
            sized(X, 9, 9, mode="linear", keep_aspect_ratio_policy=policy),
            sizes=OPEN[:2],
            oracle=reference,
        )
        for policy in ("not_larger", "not_smaller")
    },
    "crop": case(*map(cropped, ("nearest", "linear", "cubic")), oracle=reference),
    "uint8": case(
        scaled(uniform(0, 256, 1, 1, 4, 5, dtype=np.uint8), 2, 2, mode="linear"), oracle=reference
    ),
    "int32-nearest": scaled(uniform(0, 2**31, 1, 1, 4, 5, dtype=np.int32), 3, 2),
    "opset-10": case(
        *(node("Resize", SMALL, [1.0, 1.0, 0.6, 2.5], mode=mode) for mode in ("nearest", "linear")),
        opset=10,
    ),
    "opset-11": case(
        node(
            "Resize",
            SMALL,
            np.float32([]),
            np.float32([]),
            [1, 2, 4, 18],
            coordinate_transformation_mode="tf_half_pixel_for_nn",
        ),
        opset=11,
    ),
    "upsample": case(node("Upsample", X, [1.0, 1.0, 2.0, 3.0], mode="linear"), opset=9, sizes=OPEN),
    "upsample-attribute": case(node("Upsample", SMALL, scales=[1.0, 1.0, 2.0, 1.5]), opset=7),
}


@configurations("fp32", "fp16", "no-64-bits")
@table(COMMON)
def test_common_resize(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_resize(row):
    row.check()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nearest_picks_the_same_pixels(transform):
    options = {"coordinate_transformation_mode": transform}
    results = [scaled(X, 4, 0.5, nearest_mode=rounding, **options) for rounding in ROUNDINGS]
    check(*results, sizes=[{"h": 5, "w": 8}, {"h": 3, "w": 70}], tolerance=(0, 0))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_interpolation_in_each_coordinate_mode(transform):
    options = {"coordinate_transformation_mode": transform}
    check(*(scaled(SMALL, 1.7, 0.6, mode=mode, **options) for mode in ("linear", "cubic")))


def test_bad_resizes_are_refused():
    check_refused(scaled(SMALL, 2, 0), "scale must be positive")
    check_refused(scaled(SMALL, 2), "expected either 4 scales")
    check_refused(scaled(SMALL, 2, 2, mode="area"), "mode is 'area'")
