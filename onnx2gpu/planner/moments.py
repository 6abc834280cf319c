"""Decides who takes the partial moments of each `Moments`, and who joins them.

The product that stores the tensor takes them, one set for each tile, or else a pass of their own
does. Products that need those of their own rows join them, or else a small kernel does. How many
there are depends on tiles, so this follows tiling.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.moments import VARIANCE, Moments, Plane
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.sizes import (
    Size,
    ceil_div,
    hint,
    power_of_two_within,
    product,
    same,
    variables_of,
)
from onnx2gpu.graph.tensor import Tensor, ancestry
from onnx2gpu.planner.costs.reduce import MOMENT_WORDS
from onnx2gpu.planner.mma.engine import Tile
from onnx2gpu.planner.positions import follow, probe, start_of_vector, variable, varies
from onnx2gpu.planner.precision import reads_rounded
from onnx2gpu.planner.spec import Kernel, KernelSpec, Partials
from onnx2gpu.planner.storage import PLAIN, VECTOR_BYTES, Storage
from onnx2gpu.planner.values import Provided
from onnx2gpu_runtime.plan import Role

MAX_JOINED_PARTS = 32
"""For each thread of a product, which holds them in registers."""
_JOINED_BYTES = 8
"""Of shared memory, for the mean and the scale of a row."""


def share_moments(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    kernels = {spec.storage: spec for spec in specs}
    readers: dict[Storage, list[Storage]] = defaultdict(list)
    for spec in kernels.values():
        for _, storage in spec.bound_operands:
            readers[storage].append(spec.storage)
    instead: dict[Storage, list[KernelSpec]] = {}
    for spec in specs:
        if not isinstance(node := spec.result, Moments):
            continue
        producer = kernels.get(spec.operands.get(node.inputs[0], spec.storage))
        if producer and (partials := _in_epilogue(producer, node)):
            kernels[producer.storage] = replace(producer, partials=partials)
            storage, instead[spec.storage] = partials.storage, []
        else:
            storage = _partials(1, 1, product(node.kept))
            instead[spec.storage] = [replace(spec, storage=storage)]
        own = [kernels[x] for x in readers[spec.storage]]
        if all(_can_join(x, node, storage) for x in own):
            for x in own:
                operands = {**x.operands, node: storage}
                kernels[x.storage] = replace(x, operands=operands, joins=(*x.joins, node))
        else:
            checks = node.is_folded or reads_rounded(spec.operands)
            family = "join rounded" if checks else "join"
            join = replace(spec, family=family, body=(node,), operands={node.inputs[0]: storage})
            instead[spec.storage].append(replace(join, choice=None))
    return [x for storage, spec in kernels.items() for x in instead.get(storage, [spec])]


def has_room_to_join(kernel: Kernel, rows: int, shared_vectors: int) -> bool:
    """Whether a tile leaves enough shared memory for the moments that its epilogue reads."""
    count = sum(isinstance(x, Moments) and x.is_folded for x in kernel.operands)
    taken = (shared_vectors + 1) * VECTOR_BYTES  # one is for `split_k.glsl`
    return taken + count * rows * _JOINED_BYTES <= kernel.capabilities.shared_bytes


def planes_of(spec: Kernel, moments: Tensor) -> list[Plane]:
    return [x for x in spec.body if isinstance(x, Plane) and x.inputs[0] is moments]


def row_read(spec: KernelSpec, moments: Tensor) -> Size | None:
    """Which moments a product's epilogue reads, if that depends only on its item and row."""
    planes = planes_of(spec, moments)
    positions, _ = follow(spec.chain, _anywhere(spec.anchors[0]))
    evaluator = spec.evaluator({x: Provided(x.dtype, "") for x in (*spec.anchors, *planes)})
    evaluator.located.update(zip(spec.chain, positions, strict=False))
    evaluator.value(spec.result, positions[-1])
    first, *others = (PLAIN.address(p, x.shape) for x in planes for p in evaluator.positions_of(x))
    return first if all(same(first, x) for x in others) and _is_by_row(first) else None


def shared_vectors_by_column(tile: Tile, span: int) -> int:
    """In which each thread leaves its count, and the mean and the squares of each span."""
    return ceil_div(tile.threads * (2 * tile.engine.lanes // span + 1), MOMENT_WORDS)


def joiners(tile: Tile) -> int:
    """How many neighbours in a subgroup share the parts of a row."""
    return power_of_two_within(max(min(tile.threads // tile.rows, tile.engine.warp), 1))


def _partials(items: Size, parts: Size, rows: Size) -> Storage:
    return Storage(Role.SCRATCH, FLOAT32, (items, parts, rows, MOMENT_WORDS))


def _anywhere(node: Tensor) -> Position:
    *batch, rows, columns = node.shape
    item = unflatten_position(variable("item", product(batch)), batch)
    return *item, variable("row", rows), variable("column", columns)


def _is_by_row(index: Size) -> bool:
    return {v.name for v in variables_of(index)} <= {"item", "row"}


def _row_of(spec: KernelSpec, moments: Moments, position: Position) -> Size:
    """The row of the moments that an element of a product ends up in."""
    target = follow(spec.chain, position)[0][-1]
    kept = tuple(0 if axis in moments.axes else c for axis, c in enumerate(target))
    return PLAIN.address(kept, moments.kept)


def _in_epilogue(spec: KernelSpec, moments: Moments) -> Partials | None:
    is_product = spec.family in ("matmul", "convolution") and spec.result is moments.inputs[0]
    if not is_product or spec.partials or spec.merged or not spec.has_spare_bindings:
        return None
    return _by_row(spec, moments) if moments.is_folded else _by_column(spec, moments)


def _by_row(spec: KernelSpec, moments: Moments) -> Partials | None:
    (node,), rows, tile = spec.anchors, product(moments.kept), spec.tile
    columns, lanes = node.shape[-1], tile.engine.lanes
    fits = (
        spec.family == "matmul"
        and same(node.size, spec.result.size)
        and same(rows * columns, node.size)
        and same(columns % lanes, 0)
        and _stores_vectors(spec)
        and _is_by_row(row := _row_of(spec, moments, _anywhere(node)))
    )
    if not fits:
        return None
    span = math.gcd(int(columns), tile.columns, tile.engine.warp * lanes)
    return Partials(_partials(1, columns // span, rows), span, row)


def _stores_vectors(spec: KernelSpec) -> bool:
    """If so, a thread keeps to the same columns, and its neighbours have the next ones."""
    position, lane = probe(spec.anchors[0].shape, -1, spec.tile.engine.lanes)
    (*_, target), survives = follow(spec.chain, position)
    is_vector = start_of_vector(spec.storage.address(target), lane) is not None
    return is_vector and not any(map(varies, survives))


def _by_column(spec: KernelSpec, moments: Moments) -> Partials | None:
    """A channel may be several columns: one for each phase of a transposed convolution."""
    (node,), tile, images = spec.anchors, spec.tile, moments.kept[0]
    channels, columns, lanes = product(moments.kept[1:]), node.shape[-1], tile.engine.lanes
    position, _ = probe(node.shape, -1, lanes)
    image = variable("image", images)
    if spec.family == "convolution":
        height, width = (1, *node.shape[1:-1])[-2:]
        tiles = ceil_div(height, tile.height) * ceil_div(width, tile.width)
        is_aligned, position = same(node.shape[0], images), (image, *position[1:])
    else:
        pixels = node.shape[-2] // images
        tiles = ceil_div(pixels, tile.rows)
        is_aligned = same(pixels * images * columns, node.size) and (
            same(images, 1) or same(pixels % tile.rows, 0)
        )
        position = *position[:-2], image * pixels + variable("pixel", pixels), position[-1]
    column = variable("column", columns)
    span = math.gcd(moments.group, lanes)
    fits = (
        is_aligned
        and same(columns % channels, 0)
        and same(channels % moments.group, 0)
        and same(
            _row_of(spec, moments, (*position[:-1], column)), image * channels + column % channels
        )
        and _stores_vectors(spec)
        and has_room_to_join(spec, tile.rows, shared_vectors_by_column(tile, span))
    )
    if not fits:
        return None
    return Partials(_partials(images, tiles * (columns // channels), channels // span), span)


def _can_join(spec: KernelSpec, moments: Moments, partials: Storage) -> bool:
    if not (spec.family == "matmul" and moments.is_folded and moments.group == 1):
        return False
    planes = planes_of(spec, moments)
    loaded = ancestry(spec.anchors, spec.operands.__contains__)
    return (
        moments in spec.operands
        and moments not in loaded
        and not spec.merged
        and not spec.tile.engine.rolls_epilogue
        and hint(partials.shape[1]) <= MAX_JOINED_PARTS * joiners(spec.tile)
        and all(x.number != VARIANCE for x in planes)
        and has_room_to_join(spec, spec.tile.rows, spec.tile.shared_vectors)
        and row_read(spec, moments) is not None
    )
