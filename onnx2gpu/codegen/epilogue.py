"""Writes what a kernel does with the results of its anchors, up to storing them."""

from collections.abc import Mapping

from onnx2gpu.codegen.functions import Function
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.movement import Position
from onnx2gpu.graph.sizes import Size, same
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.moments import planes_of
from onnx2gpu.planner.positions import Mask, below, follow, vector_axis
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided, Value


def write_epilogue(
    spec: KernelSpec,
    function: Function,
    provided: Mapping[Tensor, Value],
    position: Position,
    mask: Mask = (),
    overhang: Mask = (),
) -> Size:
    """Finish `function` as the store of the result, from the anchors' values at a position.

    `overhang` excludes the lanes past the end of the axis that they run along.
    Returns the address that is written.
    """
    positions, survives = follow(spec.chain, position)
    evaluator = spec.evaluator({**provided, **_joined_planes(spec)})
    evaluator.located.update(zip(spec.chain, positions, strict=False))
    target, storage = positions[-1], spec.storage
    axis = vector_axis(target, function.lane)
    mask += survives
    value = evaluator.value(spec.result, target, mask + overhang)
    if spec.sums:
        function.adds_up(value, storage.dtype, mask + overhang)
    if spec.partials:
        function.keeps(value, mask)
    in_padding = (
        axis is not None
        and axis == storage.layout.axis % len(target)
        and storage.layout.lanes >= function.lanes
        and all(map(same, overhang, below(target[axis], storage.shape[axis]) or [-1]))
    )
    if not in_padding:
        mask, overhang = mask + overhang, ()
    address = storage.address(target)
    function.stores(value, storage, address, mask, overhang, spec.reach)
    return address


def _joined_planes(spec: KernelSpec) -> dict[Tensor, Value]:
    """What `product_moments.glsl` holds for the row that an epilogue is at."""
    return {
        plane: Provided(FLOAT32, f"planes{number}[{plane.number}]", varies=False)
        for number, moments in enumerate(spec.joins)
        for plane in planes_of(spec, moments)
    }
