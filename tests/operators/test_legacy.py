from tests.oracle import check_refused, node, normal, table

IMAGE = normal(2, 3, 5, 6)


@table(
    {
        "affine": node("Affine", IMAGE, alpha=2.0, beta=0.5),
        "image-scaler": node("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0]),
        "crop": node("Crop", IMAGE, border=[1, 2, 3, 0]),
        "crop-to-a-size": node("Crop", IMAGE, border=[1, 2, 0, 0], scale=[2, 3]),
        "dynamic-slice": node("DynamicSlice", IMAGE, [1], [-1], [3]),
    }
)
def test_dropped_operators(row):
    row.check(opset=8)


def test_a_crop_outside_the_image_is_refused():
    check_refused(node("Crop", IMAGE, border=[4, 0, 0, 0], scale=[2, 3]), "does not lie", opset=8)
