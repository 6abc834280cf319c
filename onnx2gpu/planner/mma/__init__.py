"""The ways to multiply tiles. Each is a module here and an include in `shaders/mma/`."""

from collections.abc import Callable

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.planner.mma import fma, fragments, integers, staged
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu_runtime.capabilities import Capabilities

OFFERS: list[Callable[[MatMul, bool, Capabilities], Engine | None]] = [
    integers.offer,
    fragments.offer,
    staged.offer,
    fma.offer,
]
"""The fastest first. Each gives its engine for a product, or None if it has none that suits."""


def engine_for(product: MatMul, in_half: bool, capabilities: Capabilities) -> Engine:
    return next(filter(None, (offer(product, in_half, capabilities) for offer in OFFERS)))
