"""From a graph to an executable, stage by stage. No stage needs a device."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from onnx2gpu.codegen.executable import Executable
from onnx2gpu.codegen.kernels import generate
from onnx2gpu.codegen.link import Stage, link
from onnx2gpu.graph.formulas import FormulaTable
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.legalize import legalize
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.passes import plan_kernels
from onnx2gpu.planner.schedule import schedule
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu_runtime.plan import Role


class Compilation(NamedTuple):
    """What each stage made. A graph is given by its outputs."""

    graph: list[Tensor]
    rewritten: list[Tensor]
    kernels: list[KernelSpec]
    stages: list[Stage]
    inputs: list[Input]
    """In the order that the executable takes them."""
    executable: Executable


def compile_graph(
    outputs: Mapping[Tensor, Role], options: Options, table: FormulaTable
) -> Compilation:
    """`outputs` are neither empty nor inputs; each has the role that it leaves the plan in.

    The executable's sizes are added to `table`.
    """
    graph = list(outputs)
    rewritten = rewrite(graph, partial(legalize, capabilities=options.capabilities))
    kernels = plan_kernels(dict(zip(rewritten, outputs.values(), strict=True)), options)
    dispatches = list(generate(kernels))
    order = schedule([code.uses for _, code in dispatches])
    stages: list[Stage] = [[dispatches[number] for number in stage] for stage in order]

    bound = {use.storage for _, code in dispatches for use in code.uses}
    operands = (item for x in kernels for y in (x, *x.producers) for item in y.operands.items())
    inputs = {x: storage for x, storage in operands if isinstance(x, Input) and storage in bound}
    results = {kernel.result: kernel.storage for kernel in kernels}
    executable = link(
        stages, list(inputs.values()), [results[x] for x in rewritten], options.capabilities, table
    )
    return Compilation(graph, rewritten, kernels, stages, list(inputs), executable)
