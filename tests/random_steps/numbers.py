"""Steps in other types, or at scales that strain half precision."""

import numpy as np
from onnx import TensorProto

from tests.random_graphs import need
from tests.random_steps.arithmetic import unary
from tests.random_steps.convolutions import convolution, mobile_block, pool
from tests.random_steps.drawing import any_axes, any_window, step
from tests.random_steps.movement import gather, pad, reshape, slice_, tile, transpose
from tests.random_steps.products import product
from tests.random_steps.reductions import reduction


@step(2)
def integers(g, x):
    need(x.is_exact)
    kind = g.pick(*(getattr(TensorProto, name) for name in ("INT8", "INT32", "INT64", "BOOL")))
    y = g.add("Cast", g.add("Mul", x, 4.0), to=kind)
    for _ in range(g.pick(1, 2)):
        y = g.pick(transpose, slice_, reshape, gather, tile)(g, y)
    if kind == TensorProto.INT32:
        y = g.add(g.pick("ReduceSum", "ReduceMax"), y, any_axes(g, y))
        need(all(np.abs(array.astype(np.int64)).max(initial=0) < 2048 for array in y.arrays))
    return g.add("Cast", y, to=TensorProto.FLOAT, exact=True)


@step(4)
def half_precision(g, x):
    """A stretch that the model itself declares as float16."""
    y = g.add("Cast", x, to=TensorProto.FLOAT16, exact=True)
    for _ in range(g.pick(1, 2, 3)):
        y = g.pick(transpose, gather, pad, convolution, product, pool, reduction, unary)(g, y)
    return g.add("Cast", y, to=TensorProto.FLOAT, exact=True)


def _extreme(g):
    return np.float32(10 ** g.random.uniform(-8, 8))


@step(7)
def other_scale(g, x):
    """A stretch that may be too large or too small for half. Steps that add 1 turn out unfit."""
    unit = _extreme(g)
    with g.in_units_of(unit):
        if g.chance(0.3) and x.rank and x.least[-1]:
            weights = g.numbers.integers(-2, 3, [x.fixed(-1), g.length(40, False)]) / 8
            y = g.add("MatMul", x, weights * unit)
        else:
            y = g.add("Mul", x, unit)
        for _ in range(g.pick(1, 2, 3)):
            y = g.pick(product, product, convolution, mobile_block, pool, unary, transpose)(g, y)
            # ONNX Runtime takes 1 from an exponential, which leaves no digits of a tiny number.
            need(unit > 1 or g.nodes[-1].op_type != "Elu")
    return g.add("Div", y, unit)


@step(3)
def uneven_channels(g, x):
    """Weights with a few channels at another scale, which a factor or the next weights undo."""
    depth, columns = x.fixed(-1), g.length(40, False)
    need(depth)
    units = np.where(g.numbers.random(columns) < 0.3, _extreme(g), 1).astype(np.float32)
    with g.in_units_of(units.max()):
        y = g.add("MatMul", x, g.numbers.integers(-2, 3, [depth, columns]) / 8 * units)
        y = g.add("Relu", y) if g.chance(0.5) else y
    if g.chance(0.5):
        return g.add("Div", y, units) if g.chance(0.5) else g.add("Mul", y, 1 / units)
    return g.add("MatMul", y, g.numbers.integers(-2, 3, [columns, 9]) / 8 / units[:, None])


@step(3)
def large_mean(g, x):
    """An offset that a normalisation takes away again."""
    y, offset = product(g, x), np.float32(g.pick(-300, 100, 500))
    with g.in_units_of(abs(offset)):
        y = g.add("Add", y, offset)
    need(min(y.least, default=0))
    if g.chance(0.3):
        return g.add("Softmax", y)
    return g.add("LayerNormalization", y, g.operand(y.shape[-1:]), epsilon=0.25)


def _zero_point(g, shape=()):
    kind, middle = g.pick((np.int8, 0), (np.uint8, 128))
    return (middle + g.numbers.integers(-9, 9, shape) * g.chance(0.6)).astype(kind)


@step(8)
def quantized(g, x):
    """A product between QuantizeLinear and DequantizeLinear, which must give the very codes."""
    need(x.is_exact and x.rank >= 2 and min(x.least))
    x_scale, w_scale = np.float32(0.0137), np.float32(0.0031)
    if x.rank > 2 and g.chance(0.7):
        window, channels = any_window(g, x), x.fixed(1)
        groups = g.pick(1, 1, g.pick(*(n for n in range(1, 9) if channels % n == 0)))
        operator, attributes = "Conv", {"group": groups, **window}
        shape = [
            groups * g.length(24 // groups, False),
            channels // groups,
            *window["kernel_shape"],
        ]
    else:
        operator, attributes, shape = "MatMul", {}, [x.fixed(-1), g.length(24, False)]
    # With scales along the sum, it is no product of integers.
    axis = g.pick(0, 1)
    parameters = g.pick((), (shape[axis],))
    scales = w_scale * g.numbers.integers(1, 3, parameters).astype(np.float32)
    x_zero, w_zero = _zero_point(g), _zero_point(g, parameters)
    steps = g.numbers.integers(-20, 21, shape) + 128 * (w_zero.dtype == np.uint8)
    y = g.add("QuantizeLinear", x, 0.125, x_zero)
    with g.in_units_of(1):
        operands = (
            g.add("DequantizeLinear", y, x_scale, x_zero),
            g.add("DequantizeLinear", steps.astype(w_zero.dtype), scales, w_zero, axis=axis),
        )
        y = g.add(operator, *operands, **attributes)
    # The sums are whole multiples of the two scales, so an odd step keeps them off the ties.
    codes = g.add("QuantizeLinear", y, x_scale * w_scale * 51, np.int8(0))
    return g.add("DequantizeLinear", codes, 0.0625, exact=True)


@step(3)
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
        k, v = (g.operand([*batch, *s]) for s in ((x.shape[-1], keys), (keys, g.length(70))))
        logits = rounded(g.add("MatMul", rounded(x, 0.125), rounded(k, 0.125)), 0.25)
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
