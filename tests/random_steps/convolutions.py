"""Steps with convolutions and pooling."""

import math

from tests.random_graphs import need
from tests.random_steps.arithmetic import binary, unary
from tests.random_steps.drawing import any_window, step


@step(22)
def convolution(g, x):
    window, channels = any_window(g, x), x.fixed(1)
    groups = g.pick(1, 1, 1, channels, g.pick(*(n for n in range(1, 9) if channels % n == 0)))
    outputs = groups * (g.pick(1, 1, 2) if groups == channels else g.length(40 // groups, False))
    kernel, bias = window["kernel_shape"], g.operand([outputs]) if g.chance(0.6) else None
    fan_in = channels // groups * math.prod(kernel)
    if g.chance(0.8):
        weights = g.operand([outputs, channels // groups, *kernel], fan_in)
        return g.add("Conv", x, weights, bias, group=groups, **window)
    weights = g.operand([channels, outputs // groups, *kernel], fan_in)
    extra = [g.random.randrange(stride) for stride in window["strides"]]
    return g.add("ConvTranspose", x, weights, bias, group=groups, output_padding=extra, **window)


@step(3)
def wide_convolution(g, x):
    """On whole blocks of channels, as in the middle of a network."""
    need(x.rank in (3, 4) and min(x.least[1:]))
    weights = g.operand([g.pick(16, 32, 32, 64), x.fixed(1), *[1] * (x.rank - 2)], x.fixed(1))
    y = g.add("Conv", x, weights)
    y = g.pick(unary, binary)(g, y) if g.chance(0.4) else y
    window, channels = any_window(g, y), y.fixed(1)
    if g.chance(0.85):
        del window["strides"]
    shape = [g.length(40, False), channels, *window["kernel_shape"]]
    return g.add("Conv", y, g.operand(shape, math.prod(shape[1:])), **window)


@step(10)
def pool(g, x):
    window = any_window(g, x, dilates=False)
    if g.chance(0.2):
        return g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if g.chance(0.5):
        return g.add("MaxPool", x, exact=True, ceil_mode=g.pick(0, 1), **window)
    return g.add("AveragePool", x, count_include_pad=g.pick(0, 1), **window)


@step(4)
def residual_block(g, x):
    """Branches of the same shape meet in an epilogue."""
    channels, rank = x.fixed(1), x.rank - 2
    need(rank > 0 and min(x.least[1:]))

    def branch(y):
        side, groups = g.pick(1, 3), g.pick(1, channels)
        fan_in = channels // groups * side**rank
        weights = g.operand([channels, channels // groups, *[side] * rank], fan_in)
        y = g.add("Conv", y, weights, group=groups, pads=[side // 2] * 2 * rank)
        return g.pick(unary, binary)(g, y) if g.chance(0.5) else y

    if g.chance(0.3):
        return g.add("Mul", x, g.add("Sigmoid", branch(g.add("GlobalAveragePool", x))))
    return g.add("Add", branch(x), branch(x) if g.chance(0.5) else x)


def pointwise(g, x, outputs, activates=0.5):
    y = g.add("Conv", x, g.operand([outputs, x.fixed(1), *[1] * (x.rank - 2)], x.fixed(1)))
    return g.pick(unary, binary)(g, y) if g.chance(activates) else y


def windowed(g, x):
    """A depthwise convolution or a pool, of a convolution that at times nothing else reads."""
    need(x.rank in (3, 4) and min(x.least[1:]))
    y = pointwise(g, x, g.length(40, False)) if g.chance(0.8) else convolution(g, x)
    window, channels = any_window(g, y), y.fixed(1)
    weights = g.operand([channels, 1, *window["kernel_shape"]], 9)
    y = g.add("Conv", y, weights, group=channels, **window) if g.chance(0.8) else pool(g, y)
    return g.pick(unary, binary)(g, y) if g.chance(0.3) else y


@step(7)
def mobile_block(g, x):
    """At times with a squeeze-and-excite, which fuses further for one image, or a projection."""
    y = windowed(g, g.add("Slice", x, [0], [1], [0], exact=True) if g.chance(0.4) else x)
    if g.chance(0.5):
        squeezed = g.add("GlobalAveragePool", y)
        squeezed = g.pick(unary, binary)(g, squeezed) if g.chance(0.2) else squeezed
        squeezed = pointwise(g, squeezed, g.length(12, False))
        y = g.add("Mul", y, g.add("Sigmoid", pointwise(g, squeezed, y.fixed(1))))
    return pointwise(g, y, g.length(40, False)) if g.chance(0.7) else y


@step(3)
def normalized_window(g, x):
    """Mostly over the channels, as in ConvNeXt."""
    y = windowed(g, x)
    if g.chance(0.3):
        return g.add("Softmax", y, axis=g.pick(1, 1, -1))
    y = g.add("Transpose", y, exact=True, perm=[0, *range(2, y.rank), 1]) if g.chance(0.9) else y
    return g.add("LayerNormalization", y, g.operand([y.fixed(-1)]), epsilon=0.25)


@step(2)
def pooled_features(g, x):
    """As before a classifier."""
    need(x.rank == 4 and min(x.least[1:]))
    return g.add("GlobalAveragePool", pointwise(g, x, g.length(40, False)))


@step(8)
def upsampled_convolution(g, x):
    """Only some roundings repeat each pixel, and only some windows then have fewer taps."""
    need(x.rank in (3, 4) and min(x.least))
    scales = [1.0, g.pick(1.0, 1.0, 1.0, 2.0), *(g.pick(1.0, 2.0, 2.0, 3.0) for _ in x.shape[2:])]
    transform = g.pick("asymmetric", "half_pixel")
    rounding = g.pick("floor", "round_prefer_floor")
    modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    y = g.add("Resize", x, None, scales, exact=True, **modes)
    if g.chance(0.3):
        return convolution(g, y)
    kernel, channels = [g.pick(1, 2, 3, 3, 3, 5) for _ in x.shape[2:]], y.fixed(1)
    weights = g.operand([g.length(40, False), channels, *kernel], channels * math.prod(kernel))
    return g.add("Conv", y, weights, pads=[g.pick(0, k // 2, k // 2, k) for k in kernel * 2])
