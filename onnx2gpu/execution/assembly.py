"""Compiles a trace into a segment."""

from onnx2gpu.compiler import Compilation, compile_graph
from onnx2gpu.execution.bodies import InPlace
from onnx2gpu.execution.fixed import describe, is_lazy_weight
from onnx2gpu.execution.segment import Argument, Evaluated, Fixed, Output, Segment, Source
from onnx2gpu.execution.splitting import Trace
from onnx2gpu.graph.caches import Update
from onnx2gpu.graph.formulas import FormulaTable
from onnx2gpu.graph.rewrites.slices import Slice
from onnx2gpu.graph.tensor import MAX_SIZES, Constant, Input, Sizes, Tensor
from onnx2gpu.importer.tracer import Opaque, Traced
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.plan import Role


def assemble(
    trace: Trace,
    wanted_on_host: frozenset[str],
    options: Options,
    in_place: InPlace = (),
    batch: str | None = None,
) -> tuple[Segment, Compilation]:
    arguments, table = trace.arguments, FormulaTable()
    roles: dict[Tensor, Role] = {}
    numbers: dict[Tensor, int] = {}

    def source(x: Traced, is_wanted_on_host: bool) -> Source:
        if x is None or isinstance(x, Opaque) or x in arguments.places:
            return Argument(None if x is None else arguments.places[x])
        if isinstance(x, Constant) or (not is_wanted_on_host and is_lazy_weight(x)):
            return Fixed(describe(x))
        if x.is_empty or isinstance(x, Sizes):
            elements = x.elements.flat if isinstance(x, Sizes) else ()
            return Evaluated(
                tuple(map(table.add, x.shape)), tuple(map(table.add, elements)), x.dtype
            )
        # The host often needs a tiny result next. One with an open length may not stay tiny.
        if is_wanted_on_host or (isinstance(x.size, int) and x.size <= MAX_SIZES):
            roles[x] = Role.OUTPUT
        roles.setdefault(x, Role.DEVICE_OUTPUT)
        return Output(numbers.setdefault(x, len(numbers)))

    on_host = wanted_on_host | trace.read_back
    results = tuple((name, source(x, name in on_host)) for name, x in trace.results.items())
    updates = {x for x in _updates(trace, in_place) if roles[x] is Role.DEVICE_OUTPUT}
    sliceable = arguments[batch] if batch in arguments.names else None
    compilation = compile_graph(
        roles, options, table, updates, sliceable if type(sliceable) is Input else None
    )
    slices = {
        position: (table.add(x.start), table.add(x.start + x.shape[0]))
        for position, x in enumerate(compilation.inputs)
        if isinstance(x, Slice)
    }
    # Labels outlive this trace, and formulas of different traces cannot be compared.
    open_axes: dict[str, dict[int, object]] = {
        name: {axis: hash(n) for axis, n in enumerate(x.shape) if not isinstance(n, int)}
        for name, x in trace.results.items()
        if isinstance(x, Tensor)
    }
    segment = Segment(
        arguments.signature,
        table.formulas(arguments.scope),
        compilation.executable,
        tuple(arguments.places[x.whole if isinstance(x, Slice) else x] for x in compilation.inputs),
        slices,
        results,
        open_axes,
        trace.end,
        trace.read_back,
        trace.hands_over,
        options.half,
        options.wide,
        dict(options.tuned),
    )
    return segment, compilation


def _updates(trace: Trace, in_place: InPlace) -> list[Update]:
    """The outputs that update the array which they go into, if nothing later needs its past."""
    arguments, needed = trace.arguments, set(trace.results.values())
    return [
        x
        for output, name in in_place
        if isinstance(x := trace.results.get(output), Update)
        and name in arguments.names
        and arguments[name] is x.inputs[0]
        and x.inputs[0] not in needed
    ]
