"""Reductions, several in turn over the same rows for softmax and the normalisations."""

from onnx2gpu.graph.moments import Moments
from onnx2gpu.graph.sizes import same_shape, typical
from onnx2gpu.planner.costs import reduce as costs
from onnx2gpu.planner.costs.reduce import Problem, candidates
from onnx2gpu.planner.kernels.family import Ranked, epilogue_placement
from onnx2gpu.planner.kernels.rows import Rows
from onnx2gpu.planner.spec import Kernel, KernelSpec, Placement

PROLOGUE_BYTES = 8192
"""Of shared memory, for the small sums that a kernel works out first."""


def place(kernel: Kernel) -> Placement:
    rows = rows_of(kernel)
    if revisits_rows(kernel):
        return epilogue_placement(kernel, rows.position, rows.lane, rows.lanes, kernel.reads_half)
    return epilogue_placement(kernel, rows.result_position, rows.result_lane, rows.width, False)


def _problem(spec: KernelSpec) -> Problem:
    rows, stages, stores_rows = rows_of(spec), len(spec.anchors), revisits_rows(spec)
    can_split = stages == 1 and not stores_rows and spec.can_split and not spec.producers
    counts = typical(rows.rows.count), typical(rows.columns.count)
    of_moments = isinstance(spec.result, Moments)
    return Problem(*counts, rows.lanes, rows.along_row, stages, stores_rows, can_split, of_moments)


def rank(spec: KernelSpec) -> Ranked:
    problem = _problem(spec)
    shared_bytes = spec.capabilities.shared_bytes - PROLOGUE_BYTES * bool(spec.producers)
    options = candidates(problem, subgroup_of(spec), shared_bytes, spec.options.target)
    if not spec.producers:
        return Ranked(problem, options)
    # The more threads a workgroup has, the sooner it is through its prologue.
    sums = tuple(producer.terms_shape for producer in spec.producers)
    return Ranked((problem, sums), sorted(options, key=lambda x: -x.rows * x.workers))


def cycles(spec: KernelSpec) -> float:
    """With its best tile, and without any prologue."""
    target = spec.options.target
    return costs.cycles(_problem(spec), rank(spec).candidates[0], target, target.reduce)


def rows_of(kernel: Kernel) -> Rows:
    return Rows(kernel, (8, 8) if _is_narrow(kernel) else (4, 4))


def subgroup_of(kernel: Kernel) -> int | None:
    """None if it cannot use shuffles, which move 32 bits."""
    return kernel.capabilities.subgroup_size if _is_narrow(kernel) else None


def revisits_rows(kernel: Kernel) -> bool:
    """Whether the epilogue goes through every column of a row."""
    before_views = kernel.chain[0].inputs[0] if kernel.chain else kernel.result
    return same_shape(before_views.shape, kernel.anchors[0].inputs[0].shape)


def _is_narrow(kernel: Kernel) -> bool:
    return all(x.dtype.itemsize <= 4 for x in kernel.anchors)
