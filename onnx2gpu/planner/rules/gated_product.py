"""A product works out the small sums that its loader reads, such as a squeeze-and-excite's gate."""

from dataclasses import replace

import numpy as np

from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.planner import tiling
from onnx2gpu.planner.costs import matmul as matmul_costs
from onnx2gpu.planner.costs import small_sums as costs
from onnx2gpu.planner.kernels import matmul, reduce
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.kernels.small_sums import prologue
from onnx2gpu.planner.mma.engine import Tile
from onnx2gpu.planner.rules import small_sums
from onnx2gpu.planner.rules.rule import Rule
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import VECTOR_BYTES

WORTHWHILE = 1.0
"""The most time that one kernel may take, as a multiple of that of the two."""


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    return consumer.family == "matmul" and small_sums.can_precede(producer, consumer)


def replacement(producer: KernelSpec, consumer: KernelSpec) -> KernelSpec | None:
    merged = small_sums.replacement(producer, consumer)
    if not small_sums.fits(merged):
        return None
    problem, candidates = matmul.rank(consumer)
    assert isinstance(problem, matmul_costs.Problem)
    target = merged.options.target
    room = merged.capabilities.shared_bytes - reduce.PROLOGUE_BYTES
    table, splits = (
        matmul_costs.tabulate(list(candidates)),
        np.array([x.splits for x in candidates]),
    )
    alone = matmul_costs.cycles(problem, table, splits, target, target.matmul[problem.engine.name])
    cycles = {
        tile: multiplying + _prologue_cycles(merged, problem, tile)
        for tile, multiplying in zip(candidates, alone, strict=True)
        if tile.splits == 1 and tile.shared_vectors * VECTOR_BYTES <= room
    }
    apart = alone[0] + reduce.cycles(producer)
    ranked = sorted((x for x in cycles if cycles[x] <= WORTHWHILE * apart), key=cycles.__getitem__)
    if not ranked:
        return None
    sums = tuple(level.terms_shape for level in merged.producers)
    return replace(merged, choice=tiling.choose(Ranked((problem, sums), ranked), merged.options))


def _prologue_cycles(merged: KernelSpec, problem: matmul_costs.Problem, tile: Tile) -> float:
    tiles = ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns)
    levels = prologue(merged, tile.threads, tile.engine.subgroup)
    nbytes = sum(hint(x.nbytes) for level in merged.producers for _, x in level.bound_operands)
    return costs.cycles(levels, nbytes, tile.threads, problem.items * tiles, merged.options.target)


RULE = Rule(pattern, replacement)
