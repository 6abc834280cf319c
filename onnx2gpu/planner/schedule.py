"""Groups kernels into stages. Those of one stage run together, with a barrier before them."""

from collections.abc import Sequence

from onnx2gpu.planner.kernel import Kernel
from onnx2gpu.planner.packing import Storage

LOOKBACK = 4
"""How many stages earlier than the model's order a kernel may run. Each holds memory longer."""


def stages(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    result: list[list[Kernel]] = []
    written: dict[Storage, int] = {}
    touched: dict[Storage, int] = {}
    for kernel in kernels:
        conflicts = ((touched if a.writes else written).get(a.storage, -1) for a in kernel.accesses)
        stage = max(max(conflicts) + 1, len(result) - 1 - LOOKBACK)
        if stage == len(result):
            result.append([])
        result[stage].append(kernel)
        for access in kernel.accesses:
            touched[access.storage] = max(stage, touched.get(access.storage, stage))
            if access.writes:
                written[access.storage] = stage
    return result
