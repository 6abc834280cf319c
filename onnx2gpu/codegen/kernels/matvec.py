"""The product of a few rows and one or more matrices of weights."""

from collections.abc import Iterator

from onnx2gpu.codegen.epilogue import write_epilogue
from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.contraction import MatVec
from onnx2gpu.graph.movement import unflatten_position
from onnx2gpu.graph.quantized import QUAD
from onnx2gpu.graph.sizes import Size, ceil_div, round_up
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.matvec import LANES
from onnx2gpu.planner.kernels.matvec import quantized_blocks
from onnx2gpu.planner.positions import LANE, below, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Provided, Value


def write(spec: KernelSpec) -> Iterator[Code]:
    source, tile = Source(spec.capabilities), spec.tile
    products = [x for x in spec.anchors if isinstance(x, MatVec)]
    stages = [x for x in spec.anchors if x not in products]
    a = products[0].inputs[0]
    (rows, length), columns = map(int, a.shape), int(products[0].shape[1])
    vectors, tile_columns = ceil_div(length, LANES), tile.columns * tile.groups
    tiled_columns = round_up(columns, tile_columns)

    row, lane = variable("row", rows), variable(LANE, LANES)
    vector = variable("vector", round_up(vectors, tile.workers * tile.batch))
    k = vector * LANES + lane
    provided: dict[Tensor, Value] = {}
    for number, stage in enumerate(stages):
        (terms,) = stage.inputs
        position = (*unflatten_position(row, terms.shape[:-1]), k)
        value = spec.evaluator(provided).masked(terms, position, below(k, length), 0)
        Function(source, f"terms{number}", ["row", "vector"], lane, LANES).returns(value)
        provided[stage] = Provided(stage.dtype, f"reduced{number}[row]", varies=False)
    load_a = Function(source, "load_a", ["row", "vector"], lane, LANES, prefetches=True)
    load_a.returns(spec.evaluator(provided).masked(a, (row, k), below(k, length), 0))
    bits = [
        _write_weights(spec, source, number, product, tiled_columns, vector)
        for number, product in enumerate(products)
    ]

    column = variable("column", tiled_columns)
    parameters = ["row", "column", f"float totals[{len(products)}][1]"]
    totals: dict[Tensor, Value] = {
        x: Provided(x.dtype, f"totals[{number}]", varies=False) for number, x in enumerate(products)
    }
    store = Function(source, "store", parameters, 0, 1, prefetches=True)
    write_epilogue(spec, store, totals, (row, column), below(column, columns))
    yield source.render(
        "matvec",
        tiled_columns // tile_columns,
        tile.threads,
        spec.capabilities.subgroup_size,
        operations=2 * rows * columns * length * len(products),
        rows=rows,
        columns=columns,
        vectors=vectors,
        products=bits,
        stages=stages,
        tile=tile,
    )


def _write_weights(
    spec: KernelSpec, source: Source, number: int, product: MatVec, tiled_columns: int, vector: Size
) -> int | None:
    """Write the loaders of one matrix. Returns the bits of its codes, if they load those."""
    weights = product.inputs[1]
    columns, length = weights.shape
    column, lane = variable("column", tiled_columns), variable(LANE, LANES)
    k = vector * LANES + lane
    mask = below(column, columns) + below(k, length)
    load = Function(source, f"weights{number}", ["column", "vector"], lane, LANES, True)
    load.returns(spec.evaluator().masked(weights, (column, k), mask, 0))
    if (blocks := quantized_blocks(product)) is None:
        return None

    lane = variable(LANE, QUAD)
    column = variable("quad", tiled_columns // QUAD) * QUAD + lane
    mask = below(column, columns) + below(vector, length // LANES)
    words = LANES // blocks.codes_per_word
    block = vector * LANES // blocks.block
    for name, x, parameters, along_k in zip(
        ("codes", "scales", "zeros"),
        blocks.inputs,
        (["word"], [], []),
        (vector * words + variable("word", words), block, block),
        strict=True,
    ):
        load = Function(
            source, f"{name}{number}", ["quad", "vector", *parameters], lane, QUAD, True
        )
        load.returns(spec.evaluator().value(x, (column, along_k)[: x.rank], mask))
    return blocks.bits
