"""Flash decoding: attention for one query."""

from collections.abc import Iterator

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels.attention import scores_of, write_limit
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.caches import Cache
from onnx2gpu.graph.dtypes import FLOAT32
from onnx2gpu.graph.sizes import Size, ceil_div, product, same
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.decode import LANES, LEAST_SPLIT_ITERATIONS
from onnx2gpu.planner.kernels.decode import head_position
from onnx2gpu.planner.positions import LANE, below, broadcast_source, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu.planner.values import Provided
from onnx2gpu_runtime.plan import Role


def write(spec: KernelSpec) -> Iterator[Code]:
    source, tile, (node,) = Source(spec.capabilities), spec.tile, spec.anchors
    queries, keys, values, logits, *_ = node.inputs
    batch, depth, width = node.shape[:-2], int(queries.shape[-1]), int(node.shape[-1])
    own_vectors = ceil_div(max(depth, width), tile.worker_threads * LANES)
    head, lane = head_position(batch, tile.heads), variable(LANE, LANES)
    element = variable("vector", own_vectors * tile.worker_threads) * LANES + lane

    def write_loader(function: Function, x: Tensor, length: int, *position: Size) -> None:
        item = broadcast_source(head, batch, x.shape[:-2])
        function.returns(spec.evaluator().masked(x, (*item, *position), below(element, length), 0))

    query = Function(source, "query", ["item", "head", "vector"], lane, LANES)
    write_loader(query, queries, depth, 0, element)
    runs = _runs(spec, keys.shape[-2])
    first: Size = 0
    for name, count in runs.items():
        key = first + variable("key", count)
        for role, x, length, position in (
            ("keys", keys, depth, (key, element)),
            ("values", values, width, (element, key)),
        ):
            load = Function(source, f"{role}_{name}", ["item", "key", "vector"], lane, LANES, True)
            write_loader(load, x, length, *position)
        parameters = ["item", "head", "key", "float product[1]"]
        evaluator = spec.evaluator({scores_of(spec): Provided(node.dtype, "product", varies=False)})
        function = Function(source, f"logits_{name}", parameters, 0, 1, prefetches=True)
        function.returns(evaluator.value(logits, (*head, 0, key)))
        first += count

    has_limit = write_limit(spec, source, ["item", "head"], (*head, 0))
    store = Function(source, "store", ["item", "head", "column", "float result[1]"], 0, 1, True)
    result = Provided(node.dtype, "result", varies=False)
    write_epilogue(spec, store, {node: result}, (*head, 0, variable("column", width)))

    items, subgroup, bindings = product(batch) // tile.heads, spec.capabilities.subgroup_size, {}
    assert subgroup
    if tile.splits > 1:
        partials = Storage(Role.SCRATCH, FLOAT32, (items, tile.splits, tile.heads, width + 2))
        bindings = source.split_k(partials, items)
    yield source.render(
        "decode",
        items * tile.splits,
        tile.threads + (len(runs) - 1) * subgroup,
        subgroup,
        operations=2 * logits.size * (depth + width),
        tile=tile,
        items=items,
        runs=runs,
        least_split_iterations=LEAST_SPLIT_ITERATIONS,
        own_vectors=own_vectors,
        width=width,
        has_limit=has_limit,
        split_k=bindings,
    )


def _runs(spec: KernelSpec, keys: Size) -> dict[str, Size]:
    """With the newest key apart, no load has to choose between a cache and what follows it."""
    caches = (x for x in spec.operands if isinstance(x, Cache))
    if any(same(cache.shape[cache.axis] + 1, keys) for cache in caches):
        return {"old": keys - 1, "new": 1}
    return {"old": keys}
