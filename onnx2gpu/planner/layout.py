"""Gives each stored tensor a type and a layout, and so forms the kernels.

A producer picks the layout that suits it, and a loader can read any, an element at a time if it
must. A conversion gets a kernel only where a product would repeat that for long enough to pay.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from onnx2gpu.graph.caches import Append
from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.convolution import CODE_VECTOR
from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, is_code
from onnx2gpu.graph.movement import Lookup
from onnx2gpu.graph.quantized import half_nibbles
from onnx2gpu.graph.sizes import hint, same
from onnx2gpu.graph.tensor import Constant, Input, Tensor, ancestry
from onnx2gpu.planner.fusion import Fusion
from onnx2gpu.planner.fusion.rereads import WORTH_A_DISPATCH
from onnx2gpu.planner.kernels import FAMILIES, append, family_of
from onnx2gpu.planner.mma import engine_for
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.precision import deciding_nodes
from onnx2gpu.planner.spec import Kernel, KernelSpec, anchors_of, once_per_form
from onnx2gpu.planner.storage import PLAIN, Layout, SlicedLayout, Storage, vector_layout
from onnx2gpu.planner.values import is_gather, loads
from onnx2gpu.planner.weights import weight_storage
from onnx2gpu_runtime.plan import Role

_LANES = 8
_MIN_REREADS = 3
"""Twice that for quantised weights, which are smaller to read as they are."""
_RESULT_AND_STATUS = 2
"""The bindings of a kernel that stores halves, besides its operands'."""


def place(fusion: Fusion, roles: Mapping[Tensor, Role], options: Options) -> list[KernelSpec]:
    storages: dict[Tensor, Storage] = {}
    weight = cache(partial(_weight, options))
    placement = once_per_form(lambda kernel: FAMILIES[kernel.family].place(kernel))
    needs_conversion = once_per_form(_needs_conversion)

    def kernel_of(result: Tensor) -> Kernel:
        ancestors = ancestry([result], lambda x: x in storages or _is_weight(x))
        body = tuple(x for x in ancestors if x is result or not (x in storages or _is_weight(x)))
        anchors, nodes = anchors_of(body), deciding_nodes(body)
        bindings = len(ancestors) - len(body) + _RESULT_AND_STATUS
        can_report = bindings <= options.capabilities.max_bindings
        # What cannot report that a value is out of range must not round it.
        allowed = options if can_report else replace(options, wide=frozenset(nodes))
        family = family_of(anchors, nodes, allowed)
        engine = FAMILIES[family].engine(anchors, nodes, allowed)
        layout = engine.weight_layout if engine else None
        sliced = {x for anchor in anchors for x in anchor.inputs}
        operands = {
            x: storages.get(x) or weight(x, layout if x in sliced else None)
            for x in ancestors
            if x is not result and (x in storages or _is_weight(x))
        }
        readers = (x for x in (result, *fusion.users[result]) if isinstance(x, Packed))
        return Kernel(
            family,
            body,
            operands,
            fusion.chains.get(result, ()),
            options,
            roles.get(result, Role.SCRATCH),
            may_halve=allowed.in_half(result.dtype, nodes),
            wanted_axis=next((x.axis for x in readers), None),
            engine=engine,
        )

    specs = []
    appends = {x.inputs[0]: x for x in roles if isinstance(x, Append)}
    for node in fusion.order:
        if isinstance(node, Input):
            layout = append.place_result(appends[node]).layout if node in appends else PLAIN
            storages[node] = Storage(Role.INPUT, node.dtype, node.shape, layout)
            continue
        if node in fusion.stored:
            kernel = kernel_of(node)
        elif not (isinstance(node, Packed) and _is_reread(node, fusion)):
            continue
        elif converted := _converted(node, fusion, storages, options):
            storages[node] = converted
            continue
        elif not needs_conversion(kernel := kernel_of(node)):
            continue
        dtype, layout = placement(kernel)
        storages[node] = Storage(kernel.role, dtype, node.shape, layout)
        specs.append(kernel.stored_in(storages[node]))
    return _with_tied_tables(specs)


def _with_tied_tables(specs: list[KernelSpec]) -> list[KernelSpec]:
    """A lookup reads an embedding where a product has it, so that it is stored once."""
    packed = {
        x.inputs[0].key: storage
        for spec in specs
        for x, storage in spec.operands.items()
        if isinstance(x, Packed) and isinstance(x.inputs[0], Constant)
    }

    def may_read(spec: KernelSpec, table: Tensor, storage: Storage) -> bool:
        has_digits = storage.dtype != FLOAT16 or spec.in_half(table.dtype)
        return storage.dtype == table.dtype or (spec.options.is_decoder and has_digits)

    def tied(spec: KernelSpec) -> KernelSpec:
        tables = (x.inputs[0] for x in spec.body if isinstance(x, Lookup))
        twins = ((x, packed.get(x.key)) for x in tables if isinstance(x, Constant))
        shared: dict[Tensor, Storage] = {x: s for x, s in twins if s and may_read(spec, x, s)}
        return replace(spec, operands={**spec.operands, **shared}) if shared else spec

    return list(map(tied, specs))


def _is_weight(x: Tensor) -> bool:
    """Single numbers are literals instead."""
    source = x.inputs[0] if isinstance(x, Packed) else x
    return isinstance(source, Constant) and not same(x.size, 1)


def _weight(options: Options, x: Tensor, sliced: SlicedLayout | None) -> Storage:
    if isinstance(x, Constant):
        return weight_storage(x, x.dtype, PLAIN, x.origin)
    (weights,) = x.inputs
    assert isinstance(x, Packed) and isinstance(weights, Constant)
    if x.block:
        return weight_storage(weights, x.dtype, Layout(x.axis, x.block, x.block), x.origin)
    if sliced:
        return weight_storage(weights, sliced.dtype, sliced, x.origin)
    dtype = FLOAT16 if options.in_half(x.dtype, [x.origin]) else x.dtype
    return weight_storage(weights, dtype, vector_layout(x.shape, x.axis, _LANES), x.origin)


def _is_reread(packed: Packed, fusion: Fusion) -> bool:
    """Whether a product reads it so often that a conversion could pay."""
    if _is_weight(packed) or packed in fusion.sealed or not packed.for_tiles:
        return False
    return (
        packed.rereads >= _MIN_REREADS * (2 if packed.is_fixed else 1)
        and hint(packed.shape[packed.axis]) >= _LANES
        and packed.rereads * hint(packed.size) > WORTH_A_DISPATCH
    )


def _converted(
    packed: Packed, fusion: Fusion, storages: Mapping[Tensor, Storage], options: Options
) -> Storage | None:
    """The same conversion, if another product has had it made."""
    in_half = options.in_half(packed.dtype, [packed.origin])
    for twin in fusion.users[packed.inputs[0]]:
        stored = storages.get(twin) if isinstance(twin, Packed) else None
        is_alike = stored and stored.role is Role.SCRATCH and stored.layout.axis == packed.axis
        if stored and is_alike and (in_half or stored.dtype != FLOAT16):
            return stored
    return None


def _needs_conversion(kernel: Kernel) -> bool:
    packed = kernel.result
    assert isinstance(packed, Packed)
    # Expanding a smaller matrix costs little, as it runs beside an earlier kernel.
    if half_nibbles(packed, _LANES) is not None and hint(packed.size) > WORTH_A_DISPATCH:
        in_half, capabilities = kernel.in_half(packed.dtype), kernel.options.capabilities
        if engine_for(MatMul(packed, packed), in_half, capabilities).multiplies_halves:
            return False
    lanes = CODE_VECTOR if is_code(packed.dtype) else _LANES
    position, lane = probe(packed.shape, packed.axis, lanes)
    read = list(loads(kernel.evaluator().value(packed, position)))
    too_wide = kernel.in_half(packed.dtype) and all(x.storage.dtype == FLOAT32 for x in read)
    # Other quantised weights are expanded once for a product, and not by each of its tiles.
    return packed.is_fixed or too_wide or any(is_gather(load, lane, lanes) for load in read)
