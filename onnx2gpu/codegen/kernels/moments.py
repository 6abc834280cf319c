"""Partial moments: those that products take and join, and the kernel that joins the others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.half import SMALLEST_NORMAL
from onnx2gpu.graph.moments import Moments
from onnx2gpu.graph.sizes import Size, ceil_div, hint, power_of_two_within
from onnx2gpu.planner.costs.reduce import BATCH, MOMENT_WORDS, thread_counts
from onnx2gpu.planner.moments import joiners, row_read, shared_vectors_by_column
from onnx2gpu.planner.positions import LANE, below, conditions, variable
from onnx2gpu.planner.precision import MAX_OFFSET
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu.planner.values import Load, Provided

_NEIGHBOURS = 8
"""Channels whose precision is judged together, as trained networks have a few nearly flat ones."""
_EARLY_PARTS = 4
"""A thread of a small tile has registers for so many while it multiplies."""
_WORD = variable(LANE, MOMENT_WORDS)


class Join(NamedTuple):
    """As `moments.glsl` takes it."""

    length: Size
    parts: Size
    epsilon: str
    is_centred: bool
    max_offset: int = MAX_OFFSET
    smallest_normal: float = SMALLEST_NORMAL


def write(spec: KernelSpec) -> Iterator[Code]:
    source, node, (partials,) = Source(spec.capabilities), spec.result, spec.operands.values()
    assert isinstance(node, Moments)
    (items, parts, rows, _), (planes, results) = partials.shape, node.shape
    by_item, result = results // items, variable("result", results)
    group = rows // by_item
    term = variable("term", terms := parts * group)
    row = result % by_item * group + term % group
    address = partials.address((result // by_item, term // group, row, _WORD))
    _by_word(source, "load_partial", "result", "term").returns(Load(FLOAT32, partials, address, ()))

    store = Function(source, "store", ["result", "plane", "float value[1]"], 0, 1)
    address = spec.storage.address((variable("plane", planes), result))
    store.stores(Provided(FLOAT32, "value", varies=False), spec.storage, address, ())

    if checks := spec.family == "join rounded":
        source.enable_reports()
    sharers, counts = _NEIGHBOURS if node.group == 1 else 1, thread_counts(spec.capabilities)
    wanted = 2 * power_of_two_within(ceil_div(hint(terms) * sharers, BATCH))
    threads = min(max(wanted, 4 * _NEIGHBOURS), counts[-1])
    yield source.render(
        "join_moments",
        ceil_div(results, sharers),
        threads,
        results=results,
        terms=terms,
        sharers=sharers,
        batch=1 if spec.capabilities.software else 2 * BATCH,
        checks=checks,
        judged=1 if node.is_folded else sharers,
        joins=[_join(source, node, parts)],
    )


def _write_store(source: Source, storage: Storage, index: Size, *parameters: str) -> None:
    """Write `store_moments`, whose parameters name the variables of the index."""
    function = _by_word(source, "store_moments", *parameters, f"float words[{MOMENT_WORDS}]")
    function.stores(Provided(FLOAT32, "words"), storage, index * MOMENT_WORDS + _WORD, ())


def write_for_product(spec: KernelSpec, source: Source) -> dict[str, Any]:
    """Write the functions that `product_moments.glsl` calls, and return its parameters."""
    tile, joins = spec.tile, []
    for number, moments in enumerate(spec.joins):
        storage, row = spec.operands[moments], row_read(spec, moments)
        assert row is not None
        _, parts, rows, _ = storage.shape
        address = storage.address((0, variable("part", parts), row, _WORD))
        load = Load(FLOAT32, storage, address, conditions(row) + below(row, rows))
        _by_word(source, f"load_partial{number}", "item", "row", "part").returns(load)
        source.enable_reports()
        joins.append(_join(source, moments, parts))

    takes, span, shared_vectors = None, None, tile.shared_vectors
    if spec.partials:
        storage, span, row = spec.partials
        items, parts, rows, _ = storage.shape
        if row is None:
            takes = "columns"
            _write_store(source, storage, variable("index", items * parts * rows), "index")
            shared_vectors = max(shared_vectors, shared_vectors_by_column(tile, span))
        else:
            takes, index = "rows", variable("part", parts) * rows + row
            _write_store(source, storage, index, "item", "row", "part")
    own_parts = sum(ceil_div(hint(x.parts), joiners(tile)) for x in joins)
    return {
        "joins": joins,
        "joiners": joiners(tile),
        "early_parts": own_parts <= _EARLY_PARTS,
        "takes": takes,
        "span": span,
        "shared_vectors": shared_vectors,
    }


def _join(source: Source, moments: Moments, parts: Size) -> Join:
    use, length = moments.use, moments.inputs[0].size // moments.shape[1]
    return Join(length, parts, source.number(use.epsilon, FLOAT32), use.is_centred)


def _by_word(source: Source, name: str, *parameters: str) -> Function:
    return Function(source, name, parameters, _WORD, MOMENT_WORDS)
