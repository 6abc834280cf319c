"""One module for each kernel family. Each fills in the template of its name in `shaders/`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from onnx2gpu.codegen.kernels import (
    append,
    attention,
    claim,
    convolution,
    decode,
    elementwise,
    fma_attention,
    matmul,
    matvec,
    moments,
    normalized_window,
    overwrite,
    patch,
    recurrent,
    reduce,
    scan,
    sort,
    window,
)
from onnx2gpu.codegen.source import SIZES, Code
from onnx2gpu.planner.spec import KernelSpec, once_per_form

WRITERS: dict[str, Callable[[KernelSpec], Iterable[Code]]] = {
    "append": append.write,
    "attention": attention.write,
    "claim": claim.write,
    "clear": elementwise.write_zeros,
    "convolution": convolution.write,
    "scan": scan.write,
    "decode": decode.write,
    "elementwise": elementwise.write,
    "fma_attention": fma_attention.write,
    "join": moments.write,
    "join rounded": moments.write,
    "matmul": matmul.write,
    "matvec": matvec.write,
    "moments": reduce.write,
    "normalized window": normalized_window.write,
    "overwrite": overwrite.write,
    "overwrite totals": overwrite.write_totals,
    "patch": patch.write,
    "projection": patch.write_with_projection,
    "recurrent": recurrent.write,
    "reduce": reduce.write,
    "sort": sort.write,
    "update": append.write,
    "window": window.write,
}
"""By family. Each gives the code of a kernel's dispatches, in their order."""


def generate(specs: Sequence[KernelSpec]) -> Iterator[tuple[KernelSpec, Code]]:
    """Kernels of one form share the code of the first, each with its own buffers."""

    @once_per_form
    def written(spec: KernelSpec) -> tuple[KernelSpec, list[Code]]:
        return spec, list(WRITERS[spec.family](spec))

    for spec in specs:
        first, codes = written(spec)
        own = dict(zip(first.storages, spec.storages, strict=True))
        for code in codes:
            for use in code.uses:
                if use.storage not in own:  # work space, the status, or the live sizes
                    own[use.storage] = SIZES if use.storage is SIZES else replace(use.storage)
            uses = [use._replace(storage=own[use.storage]) for use in code.uses]
            yield spec, code._replace(uses=uses)
