"""Steps that only move elements."""

import numpy as np
from onnx import TensorProto

from tests.random_graphs import need
from tests.random_steps.drawing import any_axes, any_axis, earlier, length_of, step


@step(4)
def transpose(g, x):
    need(x.rank > 1)
    return g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank), exact=True)


@step(5)
def reshape(g, x):
    axis, kind = any_axis(g, x) % x.rank, g.pick("flatten", "unsqueeze", "split", "merge", "swap")
    if kind == "flatten":
        return g.add("Flatten", x, axis=axis, exact=True)
    if kind == "unsqueeze":
        return g.add("Unsqueeze", x, [axis], exact=True)
    lengths = [length_of(g, x, i) if isinstance(n, tuple) else [n] for i, n in enumerate(x.shape)]
    if kind == "split":
        length = x.fixed(axis)
        factor = g.pick(*(n for n in range(1, length + 1) if length % n == 0))
        lengths[axis : axis + 1] = [factor], [length // factor]
    elif kind == "merge":
        need(axis + 1 < x.rank)
        pair = lengths[axis : axis + 2]
        lengths[axis : axis + 2] = [[-1] if min(x.least) else g.add("Mul", *pair)]
    else:
        g.random.shuffle(lengths)
    return g.add("Reshape", x, g.add("Concat", *lengths, axis=0), allowzero=1, exact=True)


@step(4)
def slice_(g, x):
    axis, stride = any_axis(g, x), g.pick(1, 1, 1, 2, 3, -1, -2)
    need(stride > 0 or x.least[axis])
    if g.chance(0.25):
        need(x.least[axis] > 1)
        return g.add("Split", x, axis=axis, num_outputs=2, outputs=2, exact=True)
    start, end = [g.pick(0, 0, 1, 2, 4, 8, -3)], [g.pick(1000, 1000, -1, -2, 4, 8, 9)]
    if g.chance(0.3):
        end = g.add("Div", g.add("Add", length_of(g, x, axis), [1]), [2])
    start, end = (start, end) if stride > 0 else (end, g.pick(start, [-1000]))
    return g.add("Slice", x, start, end, [axis], [stride], exact=True)


@step(5)
def concat(g, x):
    axis = any_axis(g, x) % x.rank

    def others(y):
        return y.shape[:axis], y.shape[axis + 1 :], y.rank

    parts = [x]
    for _ in range(g.pick(1, 1, 2, 4)):
        shape = [*x.shape[:axis], g.length(16), *x.shape[axis + 1 :]]
        parts.append(earlier(g, lambda y: others(y) == others(x)) or g.operand(shape))
    return g.add("Concat", *g.random.sample(parts, len(parts)), axis=axis, exact=True)


@step(4)
def pad(g, x):
    axes, mode = any_axes(g, x)[:2], g.pick("constant", "constant", "reflect", "edge", "wrap")
    amounts = [g.pick(0, 1, 2, 4, -1 if mode == "constant" else 1) for _ in axes * 2]
    reach = 1 if mode == "constant" else max(amounts)
    need(min(x.least) and all(x.least[axis] > 2 * (min(amounts) < 0) for axis in axes))
    need(mode == "constant" or all(x.least[axis] > reach for axis in axes))
    return g.add("Pad", x, amounts, g.pick(None, 1.5), axes, mode=mode, exact=True)


@step(2)
def tile(g, x):
    need(x.rank)
    if g.chance(0.5):
        return g.add("Tile", x, [g.pick(1, 1, 2, 3) for _ in x.shape], exact=True)
    shape = [g.pick(1, 3, 8) if n == 1 else 1 for n in [1] * g.pick(0, 1) + x.shape]
    return g.add("Expand", x, shape, exact=True)


def _indices(g, shape, length):
    need(length)
    dtype = g.pick(np.int32, np.int64)

    def draw(lengths):
        return g.numbers.integers(-length, length, lengths, dtype)

    is_fixed = all(isinstance(n, int) for n in shape)
    return g.constant(draw(shape)) if is_fixed and g.chance(0.5) else g.input(shape, draw)


@step(4)
def gather(g, x):
    axis = any_axis(g, x) % x.rank
    if g.chance(0.6):
        shape = [g.length(9) for _ in range(g.pick(0, 1, 1, 2))]
        return g.add("Gather", x, _indices(g, shape, x.least[axis]), axis=axis, exact=True)
    if g.chance(0.5):
        shape = [*x.shape[:axis], g.length(9), *x.shape[axis + 1 :]]
        return g.add("GatherElements", x, _indices(g, shape, x.least[axis]), axis=axis, exact=True)
    need(min(x.least))
    rows = g.length(9)
    columns = [_indices(g, [rows, 1], length) for length in x.least[: axis + 1]]
    columns = [g.add("Cast", column, to=TensorProto.INT64) for column in columns]
    return g.add("GatherND", x, g.add("Concat", *columns, axis=1), exact=True)


@step(1)
def scatter(g, x):
    axis = any_axis(g, x) % x.rank
    shape = [*x.shape[:axis], g.length(9), *x.shape[axis + 1 :]]
    places, combine = _indices(g, shape, x.least[axis]), g.pick("add", "max")
    return g.add("ScatterElements", x, places, g.operand(shape), axis=axis, reduction=combine)


@step(4)
def resize(g, x):
    need(x.rank == 4 and min(x.least))
    if g.chance(0.3):
        return g.add("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"), exact=True)
    scales = [1.0, 1.0, g.pick(1.0, 2.0, 3.0), 2.0]
    return g.add("Resize", x, None, scales, mode=g.pick("nearest", "linear"))


@step(2)
def positions(g, x):
    """Values that come from a shape."""
    length = g.add("Gather", g.add("Shape", x), any_axis(g, x) if g.chance(0.5) else -1)
    numbers = g.add("Range", 0, length, 1) if g.chance(0.5) else g.add("Mod", length, 3)
    return g.add("Add", x, g.add("Mul", g.add("Cast", numbers, to=TensorProto.FLOAT), 0.0625))
