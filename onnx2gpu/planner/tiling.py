"""Gives each kernel its tile: the one that tuning found, or else the cost model's first."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from onnx2gpu.graph.digest import digest
from onnx2gpu.planner.kernels import FAMILIES
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.spec import Choice, KernelSpec, once_per_form
from onnx2gpu_runtime.plan import Role


def choose_tiles(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    @once_per_form
    def choice(spec: KernelSpec) -> Choice | None:
        rank = FAMILIES[spec.family].rank
        return choose(rank(spec), spec.options) if rank else None

    return [replace(spec, choice=spec.choice or choice(spec)) for spec in with_siblings(specs)]


def with_siblings(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    """Products such as those for queries, keys and values fill the device together."""

    def kind(spec: KernelSpec) -> Hashable:
        if spec.family != "matmul":
            return spec
        inputs = (x for x in spec.operands.values() if x.role is not Role.WEIGHT)
        return frozenset(inputs), spec.anchors[0].form

    counts = Counter(kinds := list(map(kind, specs)))
    return [replace(spec, siblings=counts[x]) for spec, x in zip(specs, kinds, strict=True)]


def choose(ranked: Ranked, options: Options) -> Choice:
    problem, candidates = ranked
    key, taken = digest(problem), candidates[0]
    if wanted := options.tuned.get(key):
        taken = next((option for option in candidates if repr(option) == wanted), taken)
    return Choice(key, problem, candidates, taken)
