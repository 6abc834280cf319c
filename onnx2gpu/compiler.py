"""From a graph to an executable, stage by stage. No stage needs a device."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from onnx2gpu.codegen.executable import Executable
from onnx2gpu.codegen.kernels import generate
from onnx2gpu.codegen.link import Stage, link
from onnx2gpu.codegen.prefetch import with_prefetches
from onnx2gpu.graph.caches import Append, Update
from onnx2gpu.graph.formulas import FormulaTable
from onnx2gpu.graph.rewrites.appends import append_in_place
from onnx2gpu.graph.rewrites.slices import Slice
from onnx2gpu.graph.rewrites.subexpressions import merge_subexpressions
from onnx2gpu.graph.rewrites.updates import update_in_place
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.legalize import legalize
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.overlap import overlap_upload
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
    outputs: Mapping[Tensor, Role],
    options: Options,
    table: FormulaTable,
    in_place: Collection[Tensor] = (),
    batch: Input | None = None,
) -> Compilation:
    """`outputs` are neither empty nor inputs; each has the role that it leaves the plan in.

    The executable's sizes are added to `table`. The updates `in_place` may change their inputs.
    The input `batch` comes from the host, and may be taken in slices.
    """
    graph = list(outputs)
    merged = merge_subexpressions(update_in_place(graph, in_place))
    roles = dict(zip(merged, outputs.values(), strict=True))
    on_device = {x for x, role in roles.items() if role is Role.DEVICE_OUTPUT}
    appended = append_in_place(merged, on_device)
    rewritten = legalize(overlap_upload(appended, batch, options), options)
    kernels = plan_kernels(dict(zip(rewritten, outputs.values(), strict=True)), options)
    dispatches = list(generate(kernels))
    operands = (operand for kernel in kernels for operand in kernel.bound_operands)
    # By role, since a kernel may be given partial results in the place of an input.
    given = {x: s for x, s in operands if isinstance(x, Input) and s.role is Role.INPUT}
    slices = {storage for x, storage in given.items() if isinstance(x, Slice)}
    order = schedule([code.uses for _, code in dispatches], slices)
    stages = with_prefetches([[dispatches[i] for i in stage] for stage in order], options.target)

    appends = [kernel for kernel in kernels if isinstance(kernel.result, Append | Update)]
    caches = {kernel.storage: kernel.operands[kernel.result.inputs[0]] for kernel in appends}
    bound = {*caches.values(), *(use.storage for _, code in dispatches for use in code.uses)}
    inputs = {x: storage for x, storage in given.items() if storage in bound}
    stored = {kernel.result: kernel.storage for kernel in kernels}
    results = [stored[x] for x in rewritten]
    arguments = list(inputs.values())
    executable = link(stages, arguments, results, caches, slices, options.capabilities, table)
    return Compilation(graph, rewritten, kernels, stages, list(inputs), executable)
