"""Steps that work on each element."""

from tests.random_steps.drawing import partner, step


@step(5)
def unary(g, x):
    if g.chance(0.4):
        return g.add(g.pick("Relu", "Neg", "Abs", "Identity"), x, exact=True)
    if g.chance(0.2):
        return g.add("Clip", x, g.pick(None, -0.5), g.pick(None, 1.5), exact=True)
    if g.chance(0.2):
        return g.add(g.pick("Sqrt", "Log", "Reciprocal"), g.add("Add", g.add("Abs", x), 1.0))
    smooth = "Sigmoid Tanh Erf Gelu HardSwish HardSigmoid LeakyRelu Softplus Elu Sin Cos Mish"
    return g.add(g.pick(*smooth.split()), x)


@step(7)
def binary(g, x):
    operands = g.random.sample([x, partner(g, x)], 2)
    if g.chance(0.1):
        return g.add("Div", operands[0], g.add("Add", g.add("Abs", operands[1]), 1.0))
    if g.chance(0.15):
        return g.add(g.pick("Sum", "Mean"), *operands, *(partner(g, x) for _ in range(3)))
    operator = g.pick("Add", "Add", "Sub", "Mul", "Min", "Max")
    return g.add(operator, *operands, exact=operator in ("Min", "Max"))


@step(2)
def choose(g, x):
    y = partner(g, x)
    if x.is_exact and y.is_exact:
        condition = g.add(g.pick("Less", "Equal", "GreaterOrEqual"), x, y)
    else:
        condition = g.input(y.shape, lambda shape: g.numbers.random(shape) < 0.5)
    return g.add("Where", condition, x, partner(g, x), exact=True)
