"""Cuts kernels that would need too many bindings or too much code."""

from onnx2gpu.graph.movement import Lookup
from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.graph.tensor import Constant, Input, Tensor
from onnx2gpu.planner.fusion.partition import Fusion
from onnx2gpu_runtime.capabilities import Capabilities

MAX_OPERANDS = 24
MAX_KERNEL_NODES = 144
"""Each takes a few frames of Python's stack."""


def bindings(x: Tensor, capabilities: Capabilities) -> int:
    """How many a stored tensor may need, whatever its padding."""
    nbytes, part_bytes = hint(x.size) * x.dtype.itemsize, capabilities.max_binding_bytes
    return 1 if nbytes <= part_bytes // 2 else 2 * ceil_div(nbytes, part_bytes)


def store_at_limits(fusion: Fusion, capabilities: Capabilities) -> None:
    inlined: dict[Tensor, frozenset[Tensor]] = {}

    def is_operand(x: Tensor) -> bool:
        return x in fusion.stored or (isinstance(x, Constant) and hint(x.size) > 1)

    def gather(node: Tensor) -> frozenset[Tensor]:
        return frozenset(node.inputs).union(*(inlined[x] for x in node.inputs if not is_operand(x)))

    def load(inside: frozenset[Tensor]) -> float:
        operands = sum(bindings(x, capabilities) for x in inside if is_operand(x))
        return max(operands / budget, len(inside) / MAX_KERNEL_NODES)

    def is_worth_cutting(x: Tensor) -> bool:
        if is_operand(x) or x in fusion.sealed:
            return False
        binds_status = any(isinstance(y, Lookup) for y in (x, *inlined[x]))
        return binds_status or load(inlined[x]) > bindings(x, capabilities) / budget

    for node in fusion.order:
        result_and_status = bindings(node, capabilities) + 1
        budget = min(max(capabilities.max_bindings - result_and_status, 1), MAX_OPERANDS)
        while load(inside := gather(node)) > 1:
            cuts = list(filter(is_worth_cutting, node.inputs))
            if not cuts:
                break
            fusion.stored.add(max(cuts, key=lambda x: load(inlined[x])))
        inlined[node] = frozenset() if isinstance(node, Input) else inside
