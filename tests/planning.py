"""Compiling with no device, and steering the planner's choices."""

from functools import cache

import numpy as np

from onnx2gpu.compiler import compile_graph
from onnx2gpu.conversion import load_model
from onnx2gpu.graph.formulas import FormulaTable
from onnx2gpu.graph.sizes import Scope
from onnx2gpu.graph.tensor import Input
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.importer.tracer import Tracer
from onnx2gpu.planner import tiling
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.capabilities import Capabilities, FragmentLayout, MatrixUnit
from onnx2gpu_runtime.plan import Role
from tests.oracle import Example

LAYOUT = FragmentLayout(
    thread_bits=((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)),
    elements=((0, 0), (0, 1), (0, 8), (0, 9), (8, 0), (8, 1), (8, 8), (8, 9)),
)
LARGE = Capabilities(
    multiprocessors=132,
    subgroup_size=32,
    matrix=MatrixUnit(16, 16, 16, bfloat16=True, layouts=(LAYOUT,) * 3, int8=(16, 16, 32)),
    float16=True,
    float64=True,
    int64=True,
    memory_model=True,
    max_threads=1024,
    max_groups=2**31 - 1,
    max_bindings=1000,
    max_binding_bytes=2**31,
    shared_bytes=49_152,
    alignment=128,
)
DEVICES = {
    "large-fp16": Options(LARGE, half=True),
    "large-fp32": Options(LARGE),
    "least": Options(Capabilities()),
}


def traced(proto):
    """The inputs and the outputs of a model whose shapes are fixed."""
    model = load_model(proto)
    inputs = {port.name: Input(port.shape, port.dtype) for port in model.inputs}
    weight = cache(lambda name: initializer_tensor(name, model.initializers[name]))
    tracer = Tracer(lambda name: inputs[name] if name in inputs else weight(name), Scope())
    for item in model.body.nodes:
        tracer.trace(item)
    return list(inputs.values()), [tracer[name] for name in model.body.outputs]


def compiled(proto, options, may_slice=False):
    """The compilation and the extents of such a model. Its first input may be a batch to slice."""
    (inputs, outputs), table = traced(proto), FormulaTable()
    batch = inputs[0] if may_slice else None
    compilation = compile_graph(dict.fromkeys(outputs, Role.OUTPUT), options, table, (), batch)
    return compilation, compilation.executable.extents(list(table.sizes))


def model_of(*results, **options):
    example = Example(*results, **options)
    example.declare_outputs([np.float32(0)] * len(example.model.graph.output))
    return example.model


def kernels_of(*results, device="large-fp16", **options):
    """The kernel specifications for some nodes of `tests.oracle`."""
    return compiled(model_of(*results, **options), DEVICES[device])[0].kernels


def pick_tiles(monkeypatch, pick):
    """From now on, `pick(problem, candidates)` gives each kernel its tile."""
    choose = tiling.choose

    def picked(ranked, options):
        return choose(ranked._replace(candidates=[pick(*ranked)]), options)

    monkeypatch.setattr(tiling, "choose", picked)
