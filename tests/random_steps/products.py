"""Steps with matrix products."""

import numpy as np

from tests.random_graphs import need
from tests.random_steps.arithmetic import binary, unary
from tests.random_steps.drawing import earlier, step
from tests.random_steps.movement import reshape, slice_, transpose
from tests.random_steps.reductions import normalization


@step(8)
def product(g, x):
    need(x.rank and x.least[-1])  # ONNX Runtime may leave a sum of nothing unwritten
    depth, columns = x.shape[-1], g.length(70)
    if x.rank == 2 and g.chance(0.4):
        flipped = g.pick(0, 1)
        weights = g.operand([depth, columns][:: -1 if flipped else 1], depth)
        return g.add("Gemm", x, weights, g.operand([columns]), transB=flipped, alpha=0.5, beta=2.0)
    if x.rank >= 2 and g.chance(0.25):
        other = earlier(g, lambda y: y.rank == x.rank and y.shape[-1] == depth) or x
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return g.add("MatMul", g.add("Mul", x, 0.125), g.add("Transpose", other, perm=order))
    batch = [g.pick(1, n, n) for n in x.shape[:-2]] if g.chance(0.4) else []
    if x.rank >= 2 and x.least[-2] and g.chance(0.2):
        return g.add("MatMul", g.operand([*batch, columns, x.shape[-2]], x.shape[-2]), x)
    return g.add("MatMul", x, g.operand([*batch, depth, columns], depth))


@step(6)
def norm_between_products(g, x):
    """In each spelling, before or after a residual, and at times with something in its way."""
    need(x.rank >= 2 and min(x.least))
    width = g.pick(8, 16, 24, 40, 72, 136, g.length(70, False))

    def dense(y, columns):
        need(min(y.least))
        y = g.add("MatMul", y, g.operand([y.fixed(-1), columns], y.fixed(-1)))
        return g.add("Add", y, g.operand([columns])) if g.chance(0.7) else y

    def normalized(y):
        gain, shift, spelling = (
            g.operand([width]),
            g.operand([width]),
            g.pick("", "", "", "", "rms"),
        )
        if not spelling and g.chance(0.6):
            return g.add("LayerNormalization", y, gain, g.pick(shift, None), epsilon=0.25)
        y = y if spelling else g.add("Sub", y, g.add("ReduceMean", y, [-1]))
        root = g.add("Sqrt", g.add("Add", g.add("ReduceMean", g.add("Mul", y, y), [-1]), 0.25))
        y = g.add("Div", y, root) if g.chance(0.5) else g.add("Mul", y, g.add("Reciprocal", root))
        return g.add("Mul", g.add("Add", y, shift) if g.chance(0.3) else y, gain)

    x = dense(x, width)
    for _ in range(g.pick(1, 1, 2)):
        y = normalized(x)
        if g.chance(0.25):
            x = dense(_other_rows(g, y), width)
        else:
            z = dense(aside(g, y), width)
            x = g.add("Add", g.pick(x, y), z) if g.chance(0.7) else z
        need(x.fixed(-1) == width)
    return x


def _other_rows(g, x):
    """The same rows in another order, or some of them."""
    if x.rank > 2 and g.chance(0.6):
        order = [*g.random.sample(range(x.rank - 1), x.rank - 1), x.rank - 1]
        return g.add("Transpose", x, perm=order, exact=True)
    return g.add("Slice", x, [g.pick(0, 1)], [1000], [x.rank - 2], [g.pick(1, 2)], exact=True)


def few_rows(g, x, most):
    """Some rows along its last axis, whose number is fixed, as in a decoder's step."""
    need(x.fixed(-1) and min(x.least))
    rows = g.add("Reshape", x, [-1, x.shape[-1]], exact=True)
    count = min(g.pick(1, 1, 1, 2, g.random.randint(1, most)), rows.least[0])
    return g.add("Gather", rows, g.pick([*range(count)], [[i] for i in range(count)]), exact=True)


def aside(g, x):
    """Mostly itself, and else what may keep its neighbours from fusing."""
    return g.pick(unary, binary, transpose, reshape, slice_)(g, x) if g.chance(0.2) else x


@step(5)
def feed_forward(g, x):
    """Quantised products of a few rows, at times after a normalisation and with a gate."""
    y = few_rows(g, x, 9)

    def projection(y, columns):
        depth, bits, block = y.fixed(-1), g.pick(4, 4, 8), g.pick(16, 32, 64)
        need(depth and min(y.least))
        blocks = -(-depth // block)
        codes = g.numbers.integers(0, 256, [columns, blocks, block * bits // 8], np.uint8)
        scales = g.numbers.integers(1, 9, [columns, blocks]) / 2 ** (bits + 4)
        zeros = g.numbers.integers(0, 256, [columns, -(-blocks * bits // 8)], np.uint8)
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        return g.add("com.microsoft.MatMulNBits", y, codes, scales, g.pick(None, zeros), **sizes)

    if g.chance(0.3):
        y = normalization(g, y)
    elif g.chance(0.7):
        squares = g.add("ReduceMean", g.add("Mul", y, y), [-1])
        y = g.add("Div", y, g.add("Sqrt", g.add("Add", squares, 0.25)))
    y, columns = aside(g, y), g.length(70, False)
    gate = aside(g, projection(y, columns))
    if g.chance(0.4):
        return gate
    return g.add("Mul", g.add("Sigmoid", gate), aside(g, projection(aside(g, y), columns)))
