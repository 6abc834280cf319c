"""The tiled matrix product, on cooperative matrices where it can be and on FMAs elsewhere."""

from collections.abc import Iterator
from typing import Any

from onnx2gpu.codegen.kernels.moments import write_for_product
from onnx2gpu.codegen.kernels.operands import Loader, write_loader, write_store
from onnx2gpu.codegen.small_sums import write_prologue
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.sizes import Size, ceil_div, hint, product, require, round_up
from onnx2gpu.graph.speculation import FINITE, may_assume
from onnx2gpu.planner.mma.engine import Tile
from onnx2gpu.planner.positions import follow, probe, start_of_vector
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu.planner.values import chunk_index
from onnx2gpu_runtime.plan import Role

MIN_UNALIGNED_RESULTS = 1 << 20


def write(spec: KernelSpec) -> Iterator[Code]:
    source = Source(spec.capabilities)
    (node,) = spec.anchors
    assert isinstance(node, MatMul)
    batch, (rows, columns) = node.shape[:-2], node.shape[-2:]
    tile = spec.tile
    prologue = write_prologue(spec, source, tile.threads, tile.engine.subgroup)
    parameters = write_tile(spec, source, node, tile) | {"prologue": prologue}
    tiled = round_up(rows, tile.rows), round_up(columns, tile.columns)
    parameters["unaligned"] = unaligned = _has_unaligned_rows(spec, node)
    lanes = 1 if unaligned else tile.engine.lanes
    parameters["scatters"] = write_store(spec, source, node, lanes, *tiled)
    yield render_tiles(spec, source, product(batch), operations(node), parameters)


def _has_unaligned_rows(spec: KernelSpec, node: MatMul) -> bool:
    """And enough of them for their stores to take longer than the epilogue's loads."""
    tile = spec.tile
    if tile.splits > 1 or spec.joins or spec.partials or hint(node.size) < MIN_UNALIGNED_RESULTS:
        return False
    position, lane = probe(node.shape, -1, tile.engine.lanes)
    address = spec.storage.address(follow(spec.chain, position)[0][-1])
    is_contiguous = start_of_vector(address, lane) is not None
    return is_contiguous and chunk_index(spec.storage, address, lane, tile.engine.lanes) is None


def render_tiles(
    spec: KernelSpec, source: Source, items: Size, operations: Size, parameters: dict[str, Any]
) -> Code:
    tile, rows, columns = spec.tile, parameters["rows"], parameters["columns"]
    tiles = items * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    bindings = {}
    if tile.splits > 1:
        partials = Storage(Role.SCRATCH, FLOAT32, (tiles, tile.splits, tile.rows, tile.columns))
        bindings = source.split_k(partials, tiles)
    groups = tiles * tile.splits
    parameters = parameters | write_for_product(spec, source)
    return source.render("matmul", groups, operations=operations, split_k=bindings, **parameters)


def write_tile(spec: KernelSpec, source: Source, node: MatMul, tile: Tile) -> dict[str, Any]:
    """Write the loaders that `tile.glsl` calls, and return its parameters."""
    engine, steps = tile.engine, ceil_div(node.inputs[0].shape[-1], tile.depth)
    slicing = engine.slicing(tile, steps)
    loaders = {
        name: write_loader(spec, source, name, x, node.shape[:-2], engine, slicing, rows)
        for name, x, rows in zip("ab", node.inputs, (tile.rows, tile.columns), strict=True)
    }
    return tile_parameters(spec, source, tile, node.shape[-2], steps, loaders)


def tile_parameters(
    spec: KernelSpec,
    source: Source,
    tile: Tile,
    rows: Size,
    steps: Size,
    loaders: dict[str, Loader],
) -> dict[str, Any]:
    require(steps >= tile.splits)
    node, engine = spec.anchors[0], tile.engine
    # Limbs make NaN of an infinity, and it takes a tenth of the time to prevent that.
    if assumes_finite := engine.limbs > 1 and may_assume(FINITE) and spec.has_spare_bindings:
        source.enable_reports()
    return {
        "assumes_finite": assumes_finite,
        "threads": tile.threads,
        "subgroup": engine.subgroup,
        "matrix_type": engine.matrix_type,
        "engine": engine,
        "tile": tile,
        "rows": rows,
        "columns": node.shape[-1],
        "steps": steps,
        "refetches": not isinstance(steps, int) or steps > tile.splits,
        "operands": loaders,
        "type": source.type(node.dtype),
    }


def operations(node: MatMul) -> Size:
    return node.size * node.inputs[0].shape[-1] * 2
