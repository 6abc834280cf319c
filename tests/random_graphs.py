"""Grows a random ONNX graph, together with what ONNX Runtime computes for it at several shapes.

Each new node is run by ONNX Runtime alone, and kept if it is valid at every shape and its result
is of moderate size. So `random_steps` needs no shape rules.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.oracle import onnx_runtime, onnxruntime

OPSET = 21
RUNS = 3
MAX_ELEMENTS = 60_000
MAX_RANK = 5
MAX_MAGNITUDE = 200
LENGTHS = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 17, 24, 32, 33, 40, 70, 130)
_ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
REFUSALS = tuple(
    getattr(_ERRORS, name)
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException")
)


class Unfit(Exception):
    """An operator does not suit the value that it was drawn for."""


def need(condition):
    if not condition:
        raise Unfit


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple
    """One for each run."""
    scale: float = 1.0
    """The greatest magnitude on the way here, to which rounding errors are proportional."""
    is_exact: bool = True
    """Whether no rounding went into it, even in half precision, so that it may be compared."""

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """An open length is a tuple, with its value in each run."""
        axes = zip(*(array.shape for array in self.arrays), strict=True)
        return [lengths if len(set(lengths)) > 1 else lengths[0] for lengths in axes]

    @property
    def least(self):
        """The least length of each axis."""
        return [int(np.min(length)) for length in self.shape]

    def fixed(self, axis):
        need(self.rank > axis >= -self.rank and isinstance(self.shape[axis], int))
        return self.shape[axis]

    def declaration(self):
        shape = [n if isinstance(n, int) else "n" + "_".join(map(str, n)) for n in self.shape]
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element, shape)


class Graph:
    def __init__(self, seed):
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.is_open = self.chance(0.6)
        self.inputs, self.constants, self.nodes, self.values = [], [], [], []
        self._count, self._unit = 0, 1.0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def length(self, most=130, may_be_open=True):
        options = [n for n in LENGTHS if n <= most]
        if not (may_be_open and self.is_open and self.chance(0.45)):
            return self.pick(*options)
        first = self.pick(*options)
        # Lengths near the first tend to reuse its plan, and so put its guards to the test.
        others = (0, 1, first + 1, first + 1, first + 2, max(first - 1, 1), *options[-8::2])
        return first, *(self.pick(*others) for _ in range(RUNS - 1))

    def input(self, shape, draw=None):
        """`draw` makes an array from a shape. The default's numbers are exact in half precision."""
        shapes = [[n if isinstance(n, int) else n[run] for n in shape] for run in range(RUNS)]
        need(max(np.prod(lengths) for lengths in shapes) <= MAX_ELEMENTS)
        value = Value(self._name(), tuple(np.asarray((draw or self._eighths)(s)) for s in shapes))
        self.inputs.append(value)
        return value

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        value = Value(self._name(), (array,) * RUNS)
        self.constants.append(value)
        return value

    def operand(self, shape, fan_in=1):
        """Weights, or at times an input, scaled so that a sum of `fan_in` products stays small."""
        scale = 2 ** -(int(np.max(fan_in)).bit_length() // 2)

        def draw(lengths):
            return np.asarray(self._eighths(lengths) * scale, np.float32)

        if all(isinstance(length, int) for length in shape) and self.chance(0.75):
            need(np.prod(shape) <= MAX_ELEMENTS)
            return self.constant(draw(shape))
        return self.input(shape, draw)

    def add(self, operator, *operands, exact=False, outputs=1, **attributes):
        """Append a node, and return one of its results. `exact` is for those that never round."""
        given = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        if given[0].dtype == np.float16:
            given = [self._in_half(x) if x and x.dtype == np.float32 else x for x in given]
        inputs = list(dict.fromkeys(filter(None, given)))
        names = [self._name() for _ in range(outputs)]
        reads = [x.name if x else "" for x in given]
        domain, _, operator = operator.rpartition(".")
        node = helper.make_node(operator, reads, names, names[0], domain=domain, **attributes)
        results = []
        for name, arrays in zip(names, self._evaluate(node, inputs), strict=True):
            magnitude = max(np.abs(a, dtype=np.float64).max(initial=0) for a in arrays)
            magnitude /= self._unit
            is_float = arrays[0].dtype.kind == "f"
            need(np.isfinite(magnitude) and (magnitude <= MAX_MAGNITUDE or not is_float))
            need(all(a.size <= MAX_ELEMENTS and a.ndim == arrays[0].ndim for a in arrays))
            need(arrays[0].ndim <= MAX_RANK and any(a.size for a in arrays))
            scale = max(magnitude * is_float, *(x.scale for x in inputs))
            is_exact = not is_float or (exact and all(x.is_exact for x in inputs))
            results.append(Value(name, arrays, scale, is_exact))
        self.nodes.append(node)
        self.values += results
        return self.pick(*results)

    @contextmanager
    def in_units_of(self, unit):
        """For values at another scale, which are no outputs, and which no later step picks up."""
        first, outer = len(self.values), self._unit
        self._unit = unit
        try:
            yield
        finally:
            self._unit = outer
            del self.values[first:]

    def attempt(self, function, *arguments):
        """Call a function that adds nodes, and take them back if it turns out not to fit."""
        lists = self.inputs, self.constants, self.nodes, self.values
        lengths = [len(items) for items in lists]
        try:
            return function(self, *arguments)
        except Unfit:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return None

    def ends(self):
        """The values that no node reads."""
        read = {name for node in self.nodes for name in node.input}
        return [x for x in self.values if x.name not in read]

    def model(self, outputs):
        declared = [helper.make_value_info(x.name, x.declaration().type) for x in outputs]
        for port in declared:
            port.type.tensor_type.ClearField("shape")
        return _model(self.nodes, self.inputs, declared, self.constants)

    def feeds(self, run):
        return {x.name: x.arrays[run] for x in self.inputs}

    def _in_half(self, x):
        return self.add("Cast", x, to=TensorProto.FLOAT16, exact=True)

    def _evaluate(self, node, operands):
        inputs = [x for x in operands if x not in self.constants]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        model = _model([node], inputs, outputs, [x for x in operands if x not in inputs])
        try:
            runs = [onnx_runtime(model, {x.name: x.arrays[i] for x in inputs}) for i in range(RUNS)]
        except REFUSALS:
            raise Unfit from None
        return zip(*runs, strict=True)

    def _eighths(self, shape):
        return np.asarray(self.numbers.integers(-16, 17, shape) / 8, np.float32)

    def _name(self):
        self._count += 1
        return f"v{self._count}"


def _model(nodes, inputs, outputs, constants):
    weights = [numpy_helper.from_array(x.arrays[0], x.name) for x in constants]
    graph = helper.make_graph(nodes, "random", [x.declaration() for x in inputs], outputs, weights)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
