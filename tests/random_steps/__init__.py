"""The steps that random graphs grow by. Each takes a graph and a float32 value, and gives one."""

from tests.random_graphs import Graph
from tests.random_steps import attention, numbers, quantized  # noqa: F401 (and so all others)
from tests.random_steps.drawing import STEPS

MAX_STEPS = 10


def random_graph(seed):
    graph, first = Graph(seed), None
    while first is None:
        first = graph.attempt(_first_input)
    pool, steps = [first], graph.random.randint(2, MAX_STEPS)
    while len(pool) <= steps:
        # Going back to an earlier value makes branches, which `binary` and `concat` join.
        x = pool[-1] if graph.chance(0.75) else graph.pick(*pool)
        if result := graph.attempt(graph.pick(*STEPS), x):
            pool.append(result)
    return graph


def _first_input(g):
    rank = g.pick(1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5)
    if rank >= 3 and g.chance(0.7):
        spatial = [g.length(17 if rank < 5 else 7) for _ in range(rank - 2)]
        return g.input([g.length(3), g.length(40, may_be_open=False), *spatial])
    return g.input([g.length() for _ in range(rank)])
