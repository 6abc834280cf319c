"""Steps with attention."""

import math

import numpy as np
from onnx import TensorProto

from onnx2gpu.graph.tensor import MAX_SIZES
from tests.random_graphs import need
from tests.random_steps.arithmetic import binary, choose, unary
from tests.random_steps.drawing import step
from tests.random_steps.products import aside, few_rows

HEAD_WIDTHS = (8, 20, 32, 64, 72, 80, 128, 136, 256, 264)


@step(4)
def attention(g, x):
    need(x.rank >= 2 and x.least[-1])
    batch, depth, keys = [g.pick(1, n, n, n) for n in x.shape[:-2]], x.shape[-1], g.length()
    need(np.min(keys))
    queries = g.add("Tanh", x) if x.scale > 4 else x
    scores = g.add("MatMul", queries, g.operand([*batch, depth, keys], depth))
    for _ in range(g.pick(0, 1, 2)):
        scores = g.pick(binary, binary, choose, unary)(g, scores)
    values = g.operand([*batch, keys, g.length(70)])
    return g.add("MatMul", g.add("Softmax", scores), values)


def _tokens(g, x):
    """As [batch, length, features], and at times too many for their positions to be constants."""
    need(x.rank >= 2 and x.fixed(-1) and min(x.least))
    shape = [1, -1, x.shape[-1]] if x.rank == 2 else [0, -1, x.shape[-1]]
    y = g.add("Reshape", g.add("Tanh", x), shape)
    if g.chance(0.5):
        return y
    return g.add("Concat", y, g.operand([y.shape[0], MAX_SIZES, y.shape[2]], 4), axis=1)


def _projected(g, x, width):
    return g.add("MatMul", x, g.operand([x.shape[-1], width], 4 * x.shape[-1]))


def _is_kept(g, batch, keys):
    """A padding mask, which never hides the first key."""
    return g.input([batch, keys], lambda s: (g.numbers.random(s) < 0.7) | (np.arange(s[1]) == 0))


def _spread_mask(g, scores):
    """As exporters spell one: over all queries first, and as a bias afterwards."""
    batch, _, keys = scores.shape
    kind = g.pick("padding", "padding", "positions", "constant", "triangle")
    if kind == "padding":
        kept = g.add("Unsqueeze", _is_kept(g, batch, keys), [1])
    elif kind == "positions":
        positions = g.add("Range", 0, g.add("Gather", g.add("Shape", scores), 2), 1)
        kept = g.add("GreaterOrEqual", positions, g.pick(0, 0, 1))
    else:
        everywhere = np.ones([scores.fixed(1), scores.fixed(2)], bool)
        kept = g.constant(everywhere if kind == "constant" else np.tril(everywhere))
    kept = g.add("Expand", kept, g.add("Shape", scores))
    if g.chance(0.5):
        return g.add("Where", kept, 0.0, -16.0, exact=True)
    return g.add("Mul", g.add("Sub", g.add("Cast", kept, to=TensorProto.FLOAT), 1.0), 16.0)


@step(4)
def masked_attention(g, x):
    y, depth = _tokens(g, x), g.pick(*HEAD_WIDTHS)
    memory = y if g.chance(0.5) else g.operand([y.shape[0], g.length(), y.shape[-1]])
    need(min(memory.least))
    keys = g.add("Transpose", _projected(g, memory, depth), perm=[0, 2, 1])
    scores = g.add("Mul", g.add("MatMul", _projected(g, y, depth), keys), depth**-0.5)
    weights = g.add("Softmax", g.add("Add", scores, _spread_mask(g, scores)))
    return g.add("MatMul", weights, _projected(g, memory, g.pick(depth, *HEAD_WIDTHS)))


@step(3)
def attention_operator(g, x):
    """Mostly causal, so that kernels skip the blocks that no query sees."""
    y, heads = _tokens(g, x), g.pick(1, 1, 2, 3)
    width = heads * g.pick(*HEAD_WIDTHS)
    operands = [_projected(g, y, width) for _ in "qkv"]
    if g.chance(0.3):
        operands += [None, g.add("Cast", _is_kept(g, *y.shape[:2]), to=TensorProto.INT32)]
    options = {"num_heads": heads, "unidirectional": int(g.chance(0.8))}
    return g.add("com.microsoft.MultiHeadAttention", *operands, **options)


@step(4)
def one_query(g, x):
    """Attention over a cache and new keys, which groups of heads share."""
    rows = few_rows(g, x, 8)
    depth, heads, past = x.shape[-1], math.prod(rows.shape[:-1]), g.length()
    groups, new = g.pick(*(n for n in range(1, 9) if heads % n == 0)), g.pick(1, 1, 1, 2)

    def cache(width):
        y = g.add("Concat", *(g.operand([groups, 1, n, width], 4) for n in (past, new)), axis=2)
        y = g.add("Expand", y, [1, heads // groups, 1, 1])
        return g.add("Reshape", y, [heads, -1, width])

    queries = g.add("Reshape", g.add("Tanh", rows), [heads, 1, depth])
    scores = g.add("MatMul", queries, g.add("Transpose", cache(depth), perm=[0, 2, 1]))
    for _ in range(g.pick(0, 1, 2)):
        scores = g.pick(binary, choose, unary)(g, scores)
    weights = aside(g, g.add("Softmax", scores))
    if g.chance(0.3):
        weights = g.add("Where", g.add("IsNaN", weights), 0.0, weights)
    return g.add("MatMul", weights, cache(g.length(70, False)))
