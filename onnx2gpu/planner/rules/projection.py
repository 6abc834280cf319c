"""A patch goes on to the pointwise convolution after it, as in an inverted residual block."""

from onnx2gpu.graph.movement import flatten_position
from onnx2gpu.graph.sizes import product, same, same_shape
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.costs import projection as costs
from onnx2gpu.planner.kernels import matmul, projection
from onnx2gpu.planner.mma.fragments import Fragments
from onnx2gpu.planner.positions import variable
from onnx2gpu.planner.rules.rule import Rule, inlined, path_to_anchor
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.planner.values import Load

WORTHWHILE = 1.0
"""The most time that one kernel may take, as a multiple of that of the two."""


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    if (producer.family, consumer.family) != ("patch", "matmul"):
        return False
    (node,), engine = consumer.anchors, consumer.engine
    weights = consumer.operands.get(node.inputs[1])
    return (
        isinstance(engine, Fragments)
        and engine == producer.engine
        and weights is not None
        and isinstance(weights.layout, SlicedLayout)
        and not (producer.sums or producer.chain or consumer.producers)
        and path_to_anchor(producer, consumer) is not None
        and _has_pixels_as_rows(consumer, producer.result)
    )


def _has_pixels_as_rows(consumer: KernelSpec, x: Tensor) -> bool:
    """Whether the product's first operand is `x` as it is stored, with the channels along K."""
    (images, channels, *plane), (node,) = x.shape, consumer.anchors
    if not same_shape(node.inputs[0].shape, (1, images * product(plane), channels)):
        return False
    image, channel, *pixel = position = tuple(map(variable, "ncyx", x.shape))
    row = flatten_position((image, *pixel), (images, *plane))
    value, storage = (
        consumer.evaluator().value(node.inputs[0], (0, row, channel)),
        consumer.operands[x],
    )
    return (
        same(node.shape[0], 1)
        and isinstance(value, Load)
        and value.storage is storage
        and not value.mask
        and same(value.address, storage.address(position))
    )


def replacement(producer: KernelSpec, consumer: KernelSpec) -> KernelSpec | None:
    merged, target = inlined(producer, consumer, "projection"), consumer.options.target
    problem = projection.problem_of(merged)
    tiles, cycles = costs.ranked(problem, target)
    apart = patch_costs.ranked(problem.patch, target)[1]
    apart += patch_costs.product_cycles(matmul.problem_of(consumer), target)
    return merged if tiles and cycles <= WORTHWHILE * apart else None


RULE = Rule(pattern, replacement)
