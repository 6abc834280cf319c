"""Finds who writes each place of a scatter last: one dispatch clears them, and one claims them."""

from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.scattering import NOBODY, LastWriter
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.kernels import elementwise
from onnx2gpu.planner.positions import LANE, position_of, sweep, variable
from onnx2gpu.planner.values import Index, Number

LANES = 4


def build(job: Job) -> None:
    node = job.result
    assert isinstance(node, LastWriter)
    (targets,) = node.inputs
    storage = job.allocate()

    lane, vectors = variable(LANE, LANES), ceil_div(node.size, LANES)
    clear = Function(job.source, "compute", ["vector"], lane, LANES)
    clear.stores(Number(INT32, NOBODY), storage, variable("vector", vectors) * LANES + lane, ())
    elementwise.emit(job, vectors)

    position = position_of(sweep("element", targets.shape, range(node.rank), 0, 1, 1))
    length = node.shape[node.axis]
    address = storage.address(replaced(position, node.axis, variable("target", length)))
    for name, parameters, value in (
        ("load_target", ["element"], job.evaluator().value(targets, position)),
        ("writer_of", ["element"], Index(INT32, position[node.axis])),
        ("address_of", ["element", "target"], Index(INT32, address)),
    ):
        Function(job.source, name, parameters, 0, 1).returns(value)
    threads = min(elementwise.THREADS, job.capabilities.max_threads)
    job.emit(
        "claim",
        ceil_div(targets.size, threads),
        threads,
        count=targets.size,
        length=length,
        binding=job.source.share(storage),
    )
