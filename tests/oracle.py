"""Describe a small model as an expression, and compare a Session with ONNX Runtime on it.

    conv = node("Conv", normal("n", 3, 8, "w"), const(normal(4, 3, 3, 3)), strides=[2, 2])
    check(node("Relu", conv), sizes=[{"n": 1, "w": 9}, {"n": 2, "w": 20}])

A node's operand is one of:
- `normal`, `uniform` or a NumPy array: an input of the model, whose named lengths are open;
- `const(...)`, a Python number or a list: an initializer, int64 or float32 unless it has a type;
- another node, or `node[i]` for a later output of it;
- None, for an optional input that is left out.
"""

import os
from dataclasses import dataclass, field, replace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnx2gpu
from onnx2gpu_runtime.devices.device import open_device

OPSET = 22
IN_PARTS = 2e-5
"""The error of float32 products on bfloat16 matrices, relative to their largest result."""
TOLERANCES = {
    "float64": (1e-4, 1e-5),
    "float32": (1e-4, 1e-5),
    "float16": (4e-3, 2e-3),
    "bfloat16": (2e-2, 2e-2),
}
"""Relative and absolute, for each element. Other types are exact."""
HALF_ERROR = 1e-2
"""The relative L2 error that `precision="fp16"` may have."""


@dataclass(frozen=True, eq=False)
class Random:
    shape: tuple
    dtype: type
    bounds: tuple | None = None
    scale: float = 1.0

    def draw(self, generator, sizes):
        shape = [sizes[length] if isinstance(length, str) else length for length in self.shape]
        if self.bounds is None:
            values = generator.normal(0, self.scale, shape)
        elif np.dtype(self.dtype).kind in "biu":
            values = generator.integers(*self.bounds, shape, self.dtype)
        else:
            values = generator.uniform(*self.bounds, shape)
        return np.asarray(values).astype(self.dtype)


def normal(*shape, dtype=np.float32, scale=1.0):
    return Random(shape, dtype, scale=scale)


def uniform(low, high, *shape, dtype=np.float32):
    """From `low` up to but excluding `high`."""
    return Random(shape, dtype, (low, high))


def booleans(*shape):
    return uniform(0, 2, *shape, dtype=np.bool_)


@dataclass(frozen=True, eq=False)
class Const:
    values: Random | np.ndarray


def const(values):
    if isinstance(values, Random | np.ndarray | np.generic):
        return Const(values)
    is_float = any(isinstance(value, float) for value in np.asarray(values, object).flat)
    return Const(np.asarray(values, np.float32 if is_float else np.int64))


@dataclass(frozen=True, eq=False)
class Node:
    operator: str
    operands: tuple
    attributes: dict
    outputs: int

    def __getitem__(self, index):
        return Output(self, range(self.outputs)[index])


@dataclass(frozen=True)
class Output:
    node: Node
    index: int


def node(operator, *operands, outputs=1, **attributes):
    """`operator` is a name such as "Conv" or "com.microsoft.Gelu"."""
    return Node(operator, operands, attributes, outputs)


class Example:
    """The ONNX model that computes all outputs of some nodes, and seeded inputs for it."""

    def __init__(self, *results, opset=OPSET, seed=0):
        self._generator = np.random.default_rng(seed)
        self._graph = helper.make_graph([], "example", [], [])
        self._names, self._inputs = {}, {}
        for result in results:
            for output in result if isinstance(result, Node) else [result]:
                self._graph.output.append(ValueInfoProto(name=self._name(output)))
        domains = {item.domain for item in self._graph.node} - {""}
        opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
        self.model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10)

    def feeds(self, sizes=None):
        return {name: self._array(values, sizes) for name, values in self._inputs.items()}

    def declare_outputs(self, arrays):
        for output, array in zip(self.model.graph.output, arrays, strict=True):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)

    def _array(self, values, sizes=None):
        if isinstance(values, Random):
            return values.draw(self._generator, sizes)
        return np.asarray(values)

    def _name(self, operand):
        if operand is None:
            return ""
        if isinstance(operand, Node):
            operand = operand[0]
        if isinstance(operand, Output):
            return f"{self._define(operand.node)}_{operand.index}"
        return self._define(const(operand) if type(operand) in (int, float, list) else operand)

    def _define(self, operand):
        if id(operand) in self._names:
            return self._names[id(operand)][0]
        name = f"v{len(self._names)}"
        self._names[id(operand)] = name, operand  # keeps the operand, and so its id, alive
        if isinstance(operand, Node):
            domain, _, operator = operand.operator.rpartition(".")
            inputs = [self._name(item) for item in operand.operands]
            outputs = [f"{name}_{index}" for index in range(operand.outputs)]
            attributes = {
                key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                for key, value in operand.attributes.items()
            }
            made = helper.make_node(operator, inputs, outputs, domain=domain, **attributes)
            self._graph.node.append(made)
        elif isinstance(operand, Const):
            array = self._array(operand.values)
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype))
            self._graph.input.append(helper.make_tensor_value_info(name, element, operand.shape))
            self._inputs[name] = operand
        return name


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def reference(model, feeds):
    """ONNX's own implementation, for what ONNX Runtime lacks."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def formula(function):
    """An oracle that applies a function to the model's inputs, in order of first use."""

    def oracle(model, feeds):
        with np.errstate(all="ignore"):
            results = function(*feeds.values())
        return results if isinstance(results, tuple) else [results]

    return oracle


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), np.finfo(np.float64).tiny)


def assert_close(got, want, precision=None, tolerance=None):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(got, want)
        return
    relative, absolute = tolerance or TOLERANCES[want.dtype.name]
    matrix = open_device().capabilities.matrix
    if matrix and matrix.bfloat16 and absolute and want.dtype == np.float32:
        absolute += IN_PARTS * np.abs(want[np.isfinite(want)]).max(initial=0)
    got, want = got.astype(np.float64), want.astype(np.float64)
    if precision == "fp16":
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        assert relative_error(got[finite], want[finite]) <= HALF_ERROR
    else:
        np.testing.assert_allclose(got, want, relative, absolute)


def check(
    *results,
    opset=OPSET,
    sizes=(None,),
    precision=None,
    oracle=onnx_runtime,
    tolerance=None,
    seed=0,
):
    """Compare one Session with the oracle at each entry of `sizes`, and return the Session."""
    example = Example(*results, opset=opset, seed=seed)
    runs = [example.feeds(lengths) for lengths in sizes]
    expected = [list(map(np.asarray, oracle(example.model, feeds))) for feeds in runs]
    example.declare_outputs(expected[0])
    session = onnx2gpu.Session(example.model, precision=precision)
    for feeds, wanted in zip(runs, expected, strict=True):
        for got, want in zip(session.run(None, feeds), wanted, strict=True):
            assert_close(got, want, precision, tolerance)
    return session


def check_refused(result, message, opset=OPSET):
    """Opening or running the model must raise an `onnx2gpu.Error` that matches `message`."""
    example = Example(result, opset=opset)
    example.declare_outputs([np.float32(0)] * len(example.model.graph.output))
    with pytest.raises(onnx2gpu.Error, match=message):
        onnx2gpu.Session(example.model).run(None, example.feeds())


@dataclass(frozen=True)
class Case:
    """The arguments of `check`, as a row of a table."""

    results: tuple
    options: dict = field(default_factory=dict)

    def check(self, **options):
        return check(*self.results, **self.options | options)


def case(*results, **options):
    return Case(results, options)


def table(rows):
    """Run a test once for each named `case` or node, which it takes as `row`."""
    cases = [row if isinstance(row, Case) else case(row) for row in rows.values()]
    return pytest.mark.parametrize("row", cases, ids=list(rows))


@dataclass(frozen=True)
class Configuration:
    """A precision, and what is taken out of the device's capability record."""

    precision: str | None = None
    limits: dict = field(default_factory=dict)
    hides_layouts: bool = False
    uses_limbs: bool = False

    def applied_to(self, capabilities):
        if self.hides_layouts and capabilities.matrix:
            capabilities = replace(capabilities, matrix=capabilities.matrix.without_layouts())
        return replace(capabilities, **self.limits)


CONFIGURATIONS = {
    "fp32": Configuration(),
    "fp16": Configuration("fp16"),
    "limbs": Configuration(uses_limbs=True),
    "no-layouts": Configuration("fp16", hides_layouts=True),
    "no-matrices": Configuration("fp16", {"matrix": None}),
    "no-float16": Configuration("fp16", {"matrix": None, "float16": False}),
    "no-subgroups": Configuration(None, {"matrix": None, "subgroup_size": None}),
    "no-64-bits": Configuration(None, {"int64": False, "float64": False}),
    "small-limits": Configuration(
        None, {"max_threads": 128, "max_bindings": 4, "shared_bytes": 16_384, "memory_model": False}
    ),
}


def fuses_attention():
    return bool(open_device().capabilities.matrix)


def knows_layouts():
    matrix = open_device().capabilities.matrix
    return bool(matrix and matrix.layouts)


def slow_except(quick, values):
    """The values as parameters, of which only the `quick` are left in `make test`."""
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]),
            marks=() if value in quick else pytest.mark.slow,
        )
        for value in values
    ]


def configurations(*names, slow=()):
    """Run a test that takes the `precision` fixture in these configurations, or else in all."""
    quick = names or CONFIGURATIONS
    return pytest.mark.parametrize("precision", slow_except(quick, [*quick, *slow]), indirect=True)
