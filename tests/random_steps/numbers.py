"""Steps in other types, or at scales that strain half precision."""

import numpy as np
from onnx import TensorProto

from tests.random_graphs import need
from tests.random_steps.arithmetic import unary
from tests.random_steps.convolutions import convolution, mobile_block, pool
from tests.random_steps.drawing import any_axes, step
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
