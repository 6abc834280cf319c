"""Kernel specifications as text."""

from collections.abc import Iterator, Mapping, Sequence

from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.graph.text import node_text, shape_text
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage


def kernel_lines(specs: Sequence[KernelSpec], names: Mapping[Tensor, str]) -> Iterator[str]:
    for number, spec in enumerate(specs):
        yield f"kernel {number}: {spec.family}, for nodes {', '.join(map(repr, spec.nodes))}"
        kernels = *spec.merged, spec
        for x, storage in dict(spec.bound_operands).items():
            yield f"  reads    {names[x]}: {_storage_text(storage)}"
        for x in sorted({x for kernel in kernels for x in kernel.body}, key=lambda x: x.serial):
            yield f"  computes {node_text(x, names)}"
        yield f"  writes   {names[spec.result]}: {_storage_text(spec.storage)}"
        if sums := spec.sums:
            yield f"  writes   shares of {names[sums.result]}: {_storage_text(sums.storage)}"
        if spec.reach:
            yield "  raises   the reach of its result"
        if spec.partials:
            yield f"  takes    partial moments: {_storage_text(spec.partials.storage)}"
        if spec.choice:
            yield f"  tile     {spec.tile}" + (f" on {spec.engine.name}" if spec.engine else "")


def _storage_text(storage: Storage) -> str:
    layout = storage.layout.describe(len(storage.shape))
    if storage.layout.block:
        layout += f" in blocks of {storage.layout.block}"
    return f"{storage.dtype}{shape_text(storage.shape)}, {layout}, {storage.role.name.lower()}"
