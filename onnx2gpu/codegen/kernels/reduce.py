"""Reductions, several in turn over the same rows for softmax and the normalisations."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnx2gpu.codegen import scalar_text
from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.small_sums import write_prologue
from onnx2gpu.codegen.source import Code, Source, whole_subgroup
from onnx2gpu.graph.dtypes import FLOAT32, INT32, DType
from onnx2gpu.graph.moments import Moments
from onnx2gpu.graph.reduction import Reduce, identity
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product, typical
from onnx2gpu.graph.tensor import Tensor, constant
from onnx2gpu.planner.costs.reduce import BATCH, MOMENT_WORDS, ReduceTile
from onnx2gpu.planner.kernels.reduce import revisits_rows, rows_of, subgroup_of
from onnx2gpu.planner.kernels.rows import Rows
from onnx2gpu.planner.positions import variable
from onnx2gpu.planner.precision import row_errors
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import PLAIN, Storage
from onnx2gpu.planner.values import Provided, Value
from onnx2gpu_runtime.plan import Role


class Stage(NamedTuple):
    """One reduction, as `reduce.comp` takes it. A partial result fills `words` of type `word`."""

    type: str
    identity: str
    combine: str
    word: DType
    words: int = 1


_Written = tuple[list[Stage], dict[str, Any]]
"""A kernel's stages, and the template's settings that go with its functions."""


def write(spec: KernelSpec) -> Iterator[Code]:
    source, tile = Source(spec.capabilities), spec.tile
    threads = tile.rows * tile.workers
    subgroup = whole_subgroup(subgroup_of(spec), threads)
    prologue = write_prologue(spec, source, threads, subgroup)
    rows = rows_of(spec)
    write_functions = _write_moments if isinstance(spec.result, Moments) else _write_stages
    stages, settings = write_functions(spec, source, rows)

    row_groups = ceil_div(rows.rows.count, tile.rows)
    bindings = {}
    if tile.splits > 1:
        partials = _partials(stages[0], row_groups, tile, rows.width)
        bindings = source.split_k(partials, row_groups)
    own_vectors = ceil_div(typical(rows.columns.count), tile.workers * tile.splits)
    yield source.render(
        "reduce",
        row_groups * tile.splits,
        threads,
        subgroup,
        operations=_operations(spec),
        rows=rows.rows.count,
        columns=rows.columns.count,
        tile=tile,
        along_row=rows.along_row,
        lanes=rows.lanes,
        width=rows.width,
        batch=1 if spec.capabilities.software else min(BATCH, own_vectors),
        stays_rolled=own_vectors > spec.options.target.multiprocessor.held_vectors,
        software=spec.capabilities.software,
        stages=stages,
        split_k=bindings,
        prologue=prologue,
        **settings,
    )


def _operations(spec: KernelSpec) -> Size:
    """They count only where broadcasting makes more terms than are read, as in distances."""
    terms = product(spec.terms_shape)
    return 2 * terms if hint(terms) > sum(hint(x.size) for x in spec.operands) else 0


def _write_stages(spec: KernelSpec, source: Source, rows: Rows) -> _Written:
    stages = [x for x in spec.anchors if isinstance(x, Reduce)]
    provided: dict[Tensor, Value] = {}
    for number, stage in enumerate(stages):
        _write_load(spec, _by_column(source, f"load{number}", rows), rows, stage, provided)
        provided[stage] = Provided(stage.dtype, f"reduced{number}", varies=not rows.along_row)
    if stores_rows := revisits_rows(spec):
        function = _by_column(source, "store", rows)
        write_epilogue(spec, function, provided, rows.position, (), rows.mask)
    else:
        function = Function(source, "store", ["row"], rows.result_lane, rows.width)
        write_epilogue(spec, function, provided, rows.result_position, (), rows.rows.mask)

    errors = row_errors(spec.body, spec.operands) if source.can_report else None
    if errors is not None:
        source.enable_reports()
        function = Function(source, "row_errors", ["row"], rows.result_lane, rows.width)
        evaluator = spec.evaluator(provided)
        function.returns(evaluator.masked(errors, rows.result_position, rows.rows.mask, 0))
    settings = {"stores_rows": stores_rows, "checks_rows": errors is not None}
    return [stage_of(source, stage) for stage in stages], {"of_moments": False, **settings}


def _write_moments(spec: KernelSpec, source: Source, rows: Rows) -> _Written:
    """What `reduce_moments.glsl` calls."""
    for name, x in (("ones", constant(1, FLOAT32)), ("values", spec.result.inputs[0])):
        value = spec.evaluator().masked(x, rows.position if x.rank else (), rows.mask, 0)
        _by_column(source, f"load_{name}", rows).returns(value)
    assert isinstance(spec.result, Moments)
    row = PLAIN.address(rows.result_position, spec.result.kept)
    address = spec.storage.address((0, 0, row, variable("word", MOMENT_WORDS)))
    parameters = ["row", "word", f"float words[{rows.width}]"]
    words = Provided(FLOAT32, "words", varies=not rows.along_row)
    function = Function(source, "store_word", parameters, rows.result_lane, rows.width)
    function.stores(words, spec.storage, address, rows.rows.mask)
    stage = Stage("vec3", "vec3(0)", "merge_moments(a, b)", FLOAT32, MOMENT_WORDS)
    return [stage], {"stores_rows": False, "checks_rows": False, "of_moments": True}


def _by_column(source: Source, name: str, rows: Rows) -> Function:
    return Function(source, name, ["row", "column"], rows.lane, rows.lanes)


def _write_load(
    spec: KernelSpec,
    function: Function,
    rows: Rows,
    stage: Reduce,
    provided: Mapping[Tensor, Value],
) -> None:
    fill = identity(stage.combiner, stage.dtype)
    evaluator = spec.evaluator(provided)
    function.returns(evaluator.masked(stage.inputs[0], rows.position, rows.mask, fill))


def stage_of(source: Source, stage: Reduce) -> Stage:
    return Stage(
        source.type(stage.dtype),
        scalar_text.literal(identity(stage.combiner, stage.dtype), stage.dtype),
        scalar_text.call(stage.combiner, stage.dtype, stage.dtype, ["a", "b"]),
        stage.dtype if stage.dtype.itemsize >= FLOAT32.itemsize else INT32,
    )


def _partials(stage: Stage, row_groups: Size, tile: ReduceTile, width: int) -> Storage:
    shape = row_groups, tile.splits, tile.rows, width * stage.words
    return Storage(Role.SCRATCH, stage.word, shape)
