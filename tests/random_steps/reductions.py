"""Steps that sum, order or normalise along axes."""

import numpy as np

from tests.random_graphs import need
from tests.random_steps.convolutions import convolution, wide_convolution
from tests.random_steps.drawing import any_axes, any_axis, step


@step(5)
def reduction(g, x):
    axes = any_axes(g, x)
    operator = "Reduce" + g.pick("Sum", "Mean", "Mean", "Max", "Min", "L2", "LogSumExp")
    need(operator == "ReduceSum" or all(x.least[axis] for axis in axes))
    exact = operator in ("ReduceMax", "ReduceMin")
    reduced = g.add(operator, x, axes, keepdims=g.pick(0, 1, 1), exact=exact)
    return g.add("Sub", x, reduced) if reduced.rank == x.rank and g.chance(0.4) else reduced


@step(2)
def statistics(g, x):
    """A variance that normalises nothing, as in the pooling of speaker embeddings."""
    axes = g.pick(any_axes(g, x), list(range(any_axis(g, x) % x.rank, x.rank)))
    need(all(x.least[axis] for axis in axes))
    mean = g.add("ReduceMean", x, axes)
    deviations = g.add("Sub", x, mean)
    spread = g.add("ReduceMean", g.add("Mul", deviations, deviations), axes)
    if g.chance(0.5):
        spread = g.add("Sqrt", g.add("Add", spread, 0.25))
    return g.add("Concat", mean, spread, axis=axes[0]) if g.chance(0.5) else spread


@step(1)
def order(g, x):
    axis = any_axis(g, x)
    need(x.is_exact and min(x.least))
    if g.chance(0.5):
        places = g.add(g.pick("ArgMax", "ArgMin"), x, axis=axis, select_last_index=g.pick(0, 1))
    else:
        g.add("TopK", x, [g.random.randint(1, x.least[axis])], axis=axis, outputs=2)
        places = g.values[-1]
    return g.add("GatherElements", x, places, axis=axis, exact=True)


@step(1)
def running_total(g, x):
    return g.add("CumSum", x, any_axis(g, x), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


@step(6)
def normalization(g, x):
    axis, kind = any_axis(g, x), g.pick("Softmax", "LogSoftmax", "Layer", "Instance", "Batch")
    if kind.endswith("Softmax"):
        return g.add(kind, x, axis=axis)
    shape = x.shape[axis:] if kind == "Layer" else [x.fixed(1)]
    need(min(x.least[1:], default=0) and (kind != "Layer" or x.least[axis]))
    operands = [g.operand(shape), g.operand(shape)]
    if kind == "Batch":
        operands += [g.operand(shape), g.numbers.uniform(0.5, 2, shape)]
    options = {"axis": axis} if kind == "Layer" else {}
    # A small epsilon would magnify the rounding errors of a row that is nearly constant.
    return g.add(f"{kind}Normalization", x, *operands, epsilon=0.25, **options)


@step(6)
def group_norm(g, x):
    """In each spelling, at times with a large mean, and at times not quite one."""
    need(x.rank >= 3 and min(x.least))
    x = g.pick(convolution, convolution, wide_convolution)(g, x) if g.chance(0.7) else x
    channels, spelling = x.fixed(1), g.pick("operator", "instance", "means")
    groups = g.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    if spelling == "operator":
        operands = g.operand([channels]), g.operand([channels])
        return g.add("GroupNormalization", x, *operands, num_groups=groups, epsilon=0.25)
    y = g.add("Reshape", x, [0, groups, -1])
    if spelling == "instance":
        if g.chance(0.4):  # Only here does ONNX Runtime's own variance survive it.
            with g.in_units_of(300):
                y = g.add("Add", y, np.float32(300))
        operands = g.operand([groups]), g.operand([groups])
        y = g.add("InstanceNormalization", y, *operands, epsilon=0.25)
    else:
        centre = g.add("ReduceMean", g.pick(y, y, y, g.add("Abs", y)), g.pick([2], [2], [1, 2]))
        y = g.add("Sub", y, centre)
        variance = g.add("ReduceMean", g.add("Pow", y, 2.0), g.pick([2], [2], [1, 2]))
        y = g.add("Div", y, g.add("Sqrt", g.add("Add", variance, 0.25)))
    return g.add("Reshape", y, g.add("Shape", x))
