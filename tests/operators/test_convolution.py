import numpy as np
import pytest

from tests.oracle import (
    case,
    check,
    check_refused,
    configurations,
    const,
    node,
    normal,
    reference,
    slow_except,
    table,
    uniform,
)

OPEN = [{"n": 1, "h": 9, "w": 12}, {"n": 2, "h": 14, "w": 7}, {"n": 3, "h": 5, "w": 21}]
PRODUCT_PATHS = ("fp32", "fp16", "no-matrices")


def weights(*shape):
    return const(normal(*shape, scale=np.prod(shape[1:]) ** -0.5))


def conv(shape, outputs, kernel, group=1, **attributes):
    filters = weights(outputs, shape[1] // group, *kernel)
    return node("Conv", normal(*shape), filters, const(normal(outputs)), group=group, **attributes)


def transposed(shape, outputs, kernel, group=1, **attributes):
    filters, bias = weights(shape[1], outputs // group, *kernel), const(normal(outputs))
    return node("ConvTranspose", normal(*shape), filters, bias, group=group, **attributes)


CONVOLUTIONS = {
    "pointwise": conv((2, 24, 5, 7), 40, (1, 1)),
    "dense": conv((1, 16, 9, 9), 32, (3, 3), pads=[1, 1, 1, 1]),
    "stem": conv((1, 3, 17, 15), 10, (7, 7), strides=[2, 2], pads=[3, 3, 3, 3]),
    "odd-channels": conv((3, 13, 6, 7), 5, (2, 3), dilations=[2, 1], pads=[0, 2, 1, 0]),
    "one-pixel": conv((1, 20, 3, 3), 7, (3, 3), auto_pad="VALID"),
    "grouped": conv((2, 12, 6, 6), 9, (3, 3), group=3, auto_pad="SAME_LOWER", strides=[2, 2]),
    "narrow-groups": conv((1, 32, 5, 5), 32, (3, 3), group=8),
    "depthwise": conv((2, 10, 9, 8), 10, (3, 3), group=10, strides=[2, 1], pads=[1, 0, 1, 2]),
    "depthwise-multiplier": conv((1, 3, 8, 8), 6, (3, 2), group=3, dilations=[2, 3]),
    "1d": conv((2, 9, 30), 11, (5,), dilations=[3], pads=[12, 0]),
    "3d": conv((1, 4, 5, 6, 5), 6, (2, 3, 3), strides=[1, 2, 1], auto_pad="SAME_UPPER"),
    "run-time-weights": node("Conv", normal(1, 6, 7, 7), normal(4, 3, 3, 3), normal(4), group=2),
    "open": case(
        conv(("n", 8, "h", "w"), 8, (3, 3), strides=[2, 2], auto_pad="SAME_UPPER"), sizes=OPEN
    ),
    "open-depthwise": case(conv(("n", 8, "h", "w"), 8, (3, 3), group=8, pads=[1] * 4), sizes=OPEN),
    "transposed": transposed((1, 16, 5, 6), 8, (4, 4), strides=[2, 2], pads=[1] * 4),
    "transposed-grouped": transposed(
        (2, 6, 4, 5), 9, (3, 2), group=3, strides=[3, 2], dilations=[2, 1], output_padding=[2, 1]
    ),
    "transposed-depthwise": transposed((1, 5, 4, 4), 5, (4, 4), group=5, strides=[2, 2]),
    "transposed-open": case(transposed(("n", 8, "h", "w"), 3, (2, 2), strides=[2, 2]), sizes=OPEN),
}

VARIANTS = {
    "depthwise-wide": conv((1, 4, 50), 4, (31,), group=4, pads=[15, 15]),
    "depthwise-3d": conv((1, 3, 4, 5, 6), 3, (3, 3, 3), group=3, pads=[1] * 6),
    "depthwise-run-time-weights": node("Conv", normal(2, 5, 6, 6), normal(5, 1, 3, 3), group=5),
    "padding-wider-than-the-kernel": conv((1, 2, 3, 3), 2, (1, 1), pads=[2, 3, 1, 2]),
    "empty-batch": conv((0, 3, 5, 5), 2, (3, 3)),
    "after-a-pad": node(
        "Conv", node("Pad", normal(1, 4, 6, 6), [0, 0, 1, 2] * 2, 1.5), weights(4, 4, 3, 3)
    ),
    "after-a-reflection": node(
        "Conv",
        node("Pad", normal(1, 4, 6, 6), [0, 0, 1, 1] * 2, mode="reflect"),
        weights(4, 4, 3, 3),
    ),
    "float16": node(
        "Conv",
        normal(1, 8, 6, 6, dtype=np.float16),
        const(normal(8, 8, 1, 1, dtype=np.float16, scale=0.2)),
    ),
    "transposed-1d": transposed((2, 6, 9), 4, (16,), strides=[8], pads=[4, 4]),
    "transposed-3d": transposed((1, 3, 3, 4, 3), 2, (2, 3, 2), strides=[2, 1, 2], pads=[0, 1] * 3),
    "transposed-with-gaps": transposed((1, 2, 4, 4), 3, (1, 2), strides=[3, 3]),
    "transposed-run-time-weights": node(
        "ConvTranspose", normal(1, 4, 5, 5), normal(4, 3, 3, 3), strides=[2, 2], group=2
    ),
    **{
        f"transposed-{mode}": case(
            transposed(("n", 3, "h", "w"), 2, (3, 4), strides=[2, 3], auto_pad=mode), sizes=OPEN
        )
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "transposed-smaller-shape": transposed(
        (1, 2, 4, 4), 2, (3, 3), strides=[2, 2], output_shape=[8, 6]
    ),
    "transposed-larger-shape": transposed(
        (1, 1, 3, 3), 2, (3, 3), strides=[3, 2], output_shape=[10, 8]
    ),
}

PRODUCTS = {
    "weights": case(node("MatMul", normal("n", "w", 40), weights(40, 24)), sizes=OPEN),
    "batches": case(node("MatMul", normal(2, 1, "h", "w"), normal(3, "w", 5)), sizes=OPEN),
    "gemm": node(
        "Gemm", normal(7, 9), normal(11, 7), normal(9, 1), alpha=0.5, beta=2.0, transA=1, transB=1
    ),
}

PRODUCT_VARIANTS = {
    "open-batch-of-1": case(
        node("MatMul", normal("a", 3, 4), normal("b", 4, 5)),
        sizes=[{"a": 1, "b": 3}, {"a": 2, "b": 1}],
    ),
    "vectors": case(
        node("MatMul", normal(5), normal(5)),
        node("MatMul", normal(5), normal(2, 5, 3)),
        node("MatMul", normal(2, 3, 5), normal(5)),
    ),
    "one-row": node("Gemm", normal(1, 300), weights(10, 300), const(normal(10)), transB=1),
    "long-sum": node("MatMul", normal(4, 3000, scale=0.02), normal(3000, 6)),
    "empty-sum": node("MatMul", normal(3, 0), normal(0, 2)),
    "int32": node("MatMul", *(uniform(-9999, 9999, 6, 6, dtype=np.int32) for _ in range(2))),
    "int64": node("MatMul", *(uniform(-(2**29), 2**29, 6, 6, dtype=np.int64) for _ in range(2))),
    "gemm-without-addend": node("Gemm", normal(3, 4), normal(4, 5), np.float32([np.nan]), beta=0.0),
    "gemm-batches": case(
        node("Gemm", normal(2, 4, 3), normal(4, 5), normal(5), transA=1), opset=29, oracle=reference
    ),
}


@configurations("fp32", "no-matrices", slow=["fp16", "limbs"])
@table(CONVOLUTIONS | PRODUCTS)
def test_on_each_product_path(row, precision):
    row.check(precision=precision)


@configurations("no-float16", "no-subgroups", "no-64-bits", "small-limits")
@table({name: CONVOLUTIONS[name] for name in ("dense", "depthwise", "transposed")})
def test_on_lesser_devices(row, precision):
    row.check(precision=precision)


@table(VARIANTS | PRODUCT_VARIANTS)
def test_variant(row):
    row.check()


def random_convolution(seed):
    generator = np.random.default_rng(seed)
    rank, group = int(generator.choice([1, 2, 2, 3])), int(generator.choice([1, 1, 2, 5]))

    def draw(low, high, count=rank):
        return generator.integers(low, high, count, endpoint=True).tolist()

    kernel, strides, dilations = draw(1, 4), draw(1, 3), draw(1, 2)
    channels, outputs = (group * int(generator.choice([1, 2, 7, 12])) for _ in range(2))
    shape = (*draw(1, 3, 1), channels, *draw(7, 10))
    attributes = {"strides": strides, "dilations": dilations, "pads": draw(0, 3, 2 * rank)}
    if seed % 2:
        return conv(shape, outputs, kernel, group, **attributes)
    extra = generator.integers(0, strides).tolist()
    return transposed(shape, outputs, kernel, group, output_padding=extra, **attributes)


DRAWS = list(enumerate(PRODUCT_PATHS * 8))


@pytest.mark.parametrize(
    ("seed", "precision"), slow_except(DRAWS[:6], DRAWS), indirect=["precision"]
)
def test_random_convolution(seed, precision):
    check(random_convolution(seed), precision=precision)


def test_impossible_convolutions_are_refused():
    check_refused(node("Conv", normal(1, 3, 5, 5), normal(2, 4, 3, 3)), "do not fit an input")
    check_refused(conv((1, 3, 2, 2), 2, (5, 5)), "does not fit in")
    check_refused(conv((1, 3, 5, 5), 2, (3, 3), strides=[0, 1]), "strides must be")
    check_refused(node("MatMul", normal(2, 3), normal(4, 2)), "cannot multiply")
