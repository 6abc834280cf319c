"""Finds who writes each place of a scatter last: one dispatch clears them, and one claims them."""

from collections.abc import Iterator

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.kernels import elementwise
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.folding import NOBODY
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.scattering import LastWriter
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.positions import LANE, position_of, sweep, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.values import Index, Number

LANES = 4


def write(spec: KernelSpec) -> Iterator[Code]:
    source = Source(spec.capabilities)
    node = spec.result
    assert isinstance(node, LastWriter)
    (targets,) = node.inputs
    storage = spec.storage

    lane, vectors = variable(LANE, LANES), ceil_div(node.size, LANES)
    clear = Function(source, "compute", ["vector"], lane, LANES)
    clear.stores(Number(INT32, NOBODY), storage, variable("vector", vectors) * LANES + lane, ())
    yield elementwise.render(source, vectors)

    source = Source(spec.capabilities)
    position = position_of(sweep("element", targets.shape, range(node.rank), 0, 1, 1))
    length = node.shape[node.axis]
    address = storage.address(replaced(position, node.axis, variable("target", length)))
    for name, parameters, value in (
        ("load_target", ["element"], spec.evaluator().value(targets, position)),
        ("writer_of", ["element"], Index(INT32, position[node.axis])),
        ("address_of", ["element", "target"], Index(INT32, address)),
    ):
        Function(source, name, parameters, 0, 1).returns(value)
    threads = min(elementwise.THREADS, spec.capabilities.max_threads)
    yield source.render(
        "claim",
        ceil_div(targets.size, threads),
        threads,
        count=targets.size,
        length=length,
        binding=source.share(storage),
    )
