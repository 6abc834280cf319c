"""A window takes in the convolution before it, and never stores what lies between."""

from itertools import pairwise

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import is_computed_in_float32
from onnx2gpu.graph.movement import Pad, flatten_position
from onnx2gpu.graph.sizes import product, same_shape
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.kernels import patch
from onnx2gpu.planner.positions import follow, variable
from onnx2gpu.planner.rules.rule import Rule, inlined, path_to_anchor
from onnx2gpu.planner.spec import KernelSpec


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    if (producer.family, consumer.family, producer.result.rank) != ("matmul", "window", 4):
        return False
    path = path_to_anchor(producer, consumer)
    return (
        path is not None
        and all(user.inputs[0] is x for x, user in pairwise(path))
        and all(map(_keeps_channels, path[1:-1]))
        and _has_rows_as_pixels(producer)
    )


def _keeps_channels(x: Tensor) -> bool:
    if isinstance(x, Pad):
        return same_shape((x.before[1], x.shape[1]), (0, x.inputs[0].shape[1]))
    return isinstance(x, Packed)


def _has_rows_as_pixels(producer: KernelSpec) -> bool:
    x, (node,) = producer.result, producer.anchors
    images, channels, *plane = x.shape
    image, channel, *pixel = position = tuple(map(variable, "ncyx", x.shape))
    row = flatten_position((image, *pixel), (images, *plane))
    return (
        is_computed_in_float32(x.dtype)
        and is_computed_in_float32(node.dtype)
        and not node.inputs[0].is_fixed
        and same_shape(node.shape, (1, images * product(plane), channels))
        and same_shape(follow(producer.chain, (0, row, channel))[0][-1], position)
    )


RULE = Rule(
    pattern,
    replacement=lambda producer, consumer: inlined(producer, consumer, "patch"),
    check=lambda merged: bool(patch.rank(merged).candidates),
)
