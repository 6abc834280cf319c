"""Steps on 8-bit codes."""

import numpy as np
from onnx import TensorProto

from tests.random_graphs import need
from tests.random_steps.drawing import any_axes, any_window, step
from tests.random_steps.movement import reshape, slice_, transpose

X_SCALE, W_SCALE = np.float32(0.0137), np.float32(0.0031)
Y_SCALE = X_SCALE * W_SCALE * 51
"""Sums are whole multiples of the two scales, so an odd step keeps them off the ties."""


def _zero_point(g, shape=()):
    kind, middle = g.pick((np.int8, 0), (np.uint8, 128))
    return (middle + g.numbers.integers(-9, 9, shape) * g.chance(0.6)).astype(kind)


def _any_product(g, x):
    """An operator, its attributes and the shape of its weights."""
    need(x.rank >= 2 and min(x.least))
    if x.rank == 2 or g.chance(0.3):
        return "MatMul", {}, [x.fixed(-1), g.length(24, False)]
    window, channels = any_window(g, x), x.fixed(1)
    groups = g.pick(1, 1, g.pick(*(n for n in range(1, 9) if channels % n == 0)))
    shape = [groups * g.length(24 // groups, False), channels // groups, *window["kernel_shape"]]
    return "Conv", {"group": groups, **window}, shape


def _weights(g, shape, zero_point):
    steps = g.numbers.integers(-20, 21, shape) + 128 * (zero_point.dtype == np.uint8)
    return steps.astype(zero_point.dtype)


def _decoded_result(g, codes):
    y = g.add("DequantizeLinear", codes, 0.0625, exact=True)
    if y.rank > 2 and g.chance(0.3):
        return g.add("MaxPool", y, exact=True, **any_window(g, y, dilates=False))
    return y


@step(8)
def quantized(g, x):
    """A product between QuantizeLinear and DequantizeLinear, which must give the very codes."""
    need(x.is_exact)
    x_zero = _zero_point(g)
    y = g.add("QuantizeLinear", x, 0.125, x_zero)
    with g.in_units_of(1):
        y = g.add("DequantizeLinear", y, X_SCALE, x_zero)
        y = g.pick(transpose, reshape, slice_)(g, y) if g.chance(0.25) else y
        operator, attributes, shape = _any_product(g, y)
        # With scales along the sum, it is no product of integers.
        axis = g.pick(0, 1)
        parameters = g.pick((), (shape[axis],))
        scales = W_SCALE * g.numbers.integers(1, 3, parameters).astype(np.float32)
        w_zero = _zero_point(g, parameters)
        weights = g.add("DequantizeLinear", _weights(g, shape, w_zero), scales, w_zero, axis=axis)
        y = g.add(operator, y, weights, **attributes)
    return _decoded_result(g, g.add("QuantizeLinear", y, Y_SCALE, np.int8(0)))


@step(8)
def operator_on_codes(g, x):
    need(x.is_exact)
    operator, attributes, shape = _any_product(g, x)
    x_zero, w_zero = _zero_point(g), _zero_point(g)
    y, weights = g.add("QuantizeLinear", x, 0.125, x_zero), _weights(g, shape, w_zero)
    if g.chance(0.5):
        sums = g.add(f"{operator}Integer", y, weights, x_zero, w_zero, **attributes)
        codes = g.add("Mod", sums, np.int32(127))  # which any wrong sum would change
        return g.add("Div", g.add("Cast", codes, to=TensorProto.FLOAT), 64.0)
    operands = y, X_SCALE, x_zero, weights, W_SCALE, w_zero, Y_SCALE, x_zero
    return _decoded_result(g, g.add(f"QLinear{operator}", *operands, **attributes))


@step(5)
def quantized_attention(g, x):
    """Its logits are exact, and an odd step keeps its weights off the ties."""
    need(x.is_exact and x.rank >= 2 and min(x.least))
    batch, keys = [g.pick(1, n, n, n) for n in x.shape[:-2]], g.length()
    need(np.min(keys))

    def rounded(y, scale):
        zero_point = _zero_point(g)
        codes = g.add("QuantizeLinear", y, scale, zero_point)
        return g.add("DequantizeLinear", codes, scale, zero_point)

    with g.in_units_of(1):
        k, v = (g.operand([*batch, keys, width]) for width in (x.shape[-1], g.length(70)))
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        if g.chance(0.5):
            k = g.add("Transpose", rounded(k, 0.125), perm=order)
        else:
            k = rounded(g.add("Transpose", k, perm=order), 0.125)
        logits = rounded(g.add("MatMul", rounded(x, 0.125), k), 0.25)
        logits = g.add("Add", logits, g.operand([keys])) if g.chance(0.5) else logits
        weights, step_ = g.add("Softmax", logits), g.pick(0.137, 0.0537)
        weights = g.add("Neg", weights) if g.chance(0.15) else weights
        operands = rounded(weights, np.float32(step_)), rounded(v, 0.125)
    return g.add("MatMul", *operands)


@step(3)
def dynamically_quantized(g, x):
    """The range is exact, so its scale and codes are too."""
    need(x.is_exact and min(x.least, default=0))
    if x.rank >= 3 and g.chance(0.5):
        x = g.add("MaxPool", x, exact=True, **any_window(g, x, dilates=False))
    elif g.chance(0.7):
        x = g.add("ReduceMax", x, any_axes(g, x), exact=True)
    g.add("DynamicQuantizeLinear", x, outputs=3)
    codes, _, zero_point = g.values[-3:]
    return g.add("DequantizeLinear", codes, 1 / 64, zero_point, exact=True)
