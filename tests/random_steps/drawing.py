"""What steps share: their list, and ways to draw axes, windows and operands."""

import numpy as np

from tests.random_graphs import need

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def any_axis(g, x):
    need(x.rank)
    return g.random.randrange(-x.rank, x.rank)


def any_axes(g, x):
    need(x.rank)
    return g.random.sample(range(x.rank), g.random.randint(1, x.rank))


def earlier(g, suits):
    options = [y for y in g.values + g.inputs if y.dtype == np.float32 and suits(y)]
    return g.pick(*options) if options and g.chance(0.7) else None


def partner(g, x):
    """A value that broadcasts with `x`."""

    def broadcasts(y):
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        return y is not x and all(a == b or 1 in (a, b) for a, b in pairs)

    shape = [g.pick(1, n, n) for n in x.shape[g.random.randint(0, x.rank) :]]
    return earlier(g, broadcasts) or g.operand(shape)


def length_of(g, x, axis):
    """As a tensor of one element."""
    return g.add("Gather", g.add("Shape", x), [axis])


def any_window(g, x, dilates=True):
    need(x.rank >= 3 and min(x.least[1:]) > 0)
    rank = x.rank - 2
    sizes = (1, 1, 2, 3, 3, 3, 5, 18) if rank == 1 else (1, 1, 2, 3, 3, 3, 5)[: 9 - rank]
    kernel = [g.pick(*sizes) for _ in range(rank)]
    dilations = [g.pick(1, 1, 1, 2) if dilates else 1 for _ in kernel]
    pads = [g.pick(0, k // 2, k - 1) for k in kernel * 2]
    for i, (k, dilation) in enumerate(zip(kernel, dilations, strict=True)):
        need(x.least[2 + i] + pads[i] + pads[rank + i] > (k - 1) * dilation)
    strides = [g.pick(1, 1, 1, 2, 2, 3) for _ in kernel]
    return {"kernel_shape": kernel, "dilations": dilations, "pads": pads, "strides": strides}
