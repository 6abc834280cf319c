"""A window goes on to normalise each pixel over its channels, as in a ConvNeXt block."""

from onnx2gpu.graph.dtypes import is_computed_in_float32
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import same, same_shape
from onnx2gpu.graph.tensor import Elementwise, Tensor
from onnx2gpu.planner.costs import normalized_window as costs
from onnx2gpu.planner.costs import window as window_costs
from onnx2gpu.planner.kernels import normalized_window, reduce, window
from onnx2gpu.planner.positions import follow, variable
from onnx2gpu.planner.rules.rule import Rule, inlined
from onnx2gpu.planner.spec import KernelSpec

WORTHWHILE = 1.0
"""The most time that one kernel may take, as a multiple of that of the two."""


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    if (producer.family, consumer.family) != ("window", "reduce"):
        return False
    x, stages = producer.result, consumer.anchors
    return (
        bool(producer.capabilities.subgroup_size)
        and all(is_computed_in_float32(y.dtype) for y in (x, *producer.anchors, *stages))
        and isinstance(stages[0], Reduce)
        and stages[0].axes == (_channel_axis(producer),)
        and same_shape(stages[0].inputs[0].shape, x.shape)
        and reduce.revisits_rows(consumer)
        and _reads_in_place(consumer, x)
        and not window.plain_sides(producer)
    )


def _channel_axis(producer: KernelSpec) -> int | None:
    """Where the result has the window's channels, if it has them all and they are fixed."""
    (node,), x = producer.anchors, producer.result
    position = tuple(variable(f"axis{i}", length) for i, length in enumerate(node.shape))
    positions, survives = follow(producer.chain, position)
    if survives or not isinstance(node.shape[1], int):
        return None
    axes = enumerate(zip(positions[-1], x.shape, strict=True))
    return next((i for i, (c, n) in axes if same(c, position[1]) and same(n, node.shape[1])), None)


def _reads_in_place(consumer: KernelSpec, x: Tensor) -> bool:
    """Whether each result depends on `x` only at its own position, and through the reductions."""
    reached = {x}
    for node in consumer.body:
        if not reached.isdisjoint(node.inputs):
            if not (isinstance(node, Elementwise | Reduce) or node in consumer.chain):
                return False
            reached.add(node)
    return True


def replacement(producer: KernelSpec, consumer: KernelSpec) -> KernelSpec | None:
    merged = inlined(producer, consumer, "normalized window")
    problem, tiles = normalized_window.problem_of(merged), normalized_window.rank(merged).candidates
    target = merged.options.target
    apart = window_costs.least_cycles(problem.window, target) + reduce.cycles(consumer)
    pays = tiles and costs.cycles(problem, tiles[0], target) <= WORTHWHILE * apart
    return merged if pays else None


RULE = Rule(pattern, replacement)
