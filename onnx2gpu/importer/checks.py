"""Refuses what attributes and element types alone rule out, before any shape is known.

Each operator is tried on tensors that end the trial when they are asked for anything but their
type. What it refuses until then, it would refuse for every input. So operators check attributes
first, then types, and shapes last.
"""

import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT64, UINT32, DType
from onnx2gpu.graph.host import NotOnHost
from onnx2gpu.graph.scalars import NOT_IN_FLOAT64
from onnx2gpu.graph.tensor import Elementwise, Input, Tensor, ancestry
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.importer.refusals import Refusals
from onnx2gpu.importer.registry import Operator, lack
from onnx2gpu.importer.signatures import check_bodies, check_signature
from onnx2gpu.importer.tracer import CALL_COUNTER, Tracer, keywords, naming, operator_of, place_of
from onnx2gpu.model import Initializer, Model, Node, nodes_in
from onnx2gpu.model.elements import is_four_bit
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

OutputTypes: TypeAlias = Callable[[Node, list[DType | None]], list[DType | None]]
"""Checks the types of a node's inputs, and gives those of its outputs. None is an unknown one."""

_INPUTS_READ = {"Shape": 0, "Size": 0, "CastLike": 1, "OptionalHasElement": 0}
"""Of how many inputs these operators read the elements, where that is not all."""


class _Undecided(Exception):
    """Ends a trial."""


class _Unshaped(Tensor):
    """Has at most an element type. Even whether it is a constant is not known."""

    def __init__(self, dtype: DType | None) -> None:
        if dtype is not None and not is_four_bit(dtype):
            self.dtype = dtype

    def __getattr__(self, name: str) -> NoReturn:
        raise _Undecided

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """`isinstance` asks for this before it says no."""
        raise _Undecided


def check_model(model: Model, refusals: Refusals, output_types: OutputTypes | None = None) -> None:
    """Raise for what is invalid, and add to `refusals` what is valid but not supported."""
    _Checker(model, output_types).check(refusals)


class _Checker:
    def __init__(self, model: Model, output_types: OutputTypes | None) -> None:
        self._model, self._output_types = model, output_types
        self._types = {name: x.dtype for name, x in model.initializers.items()}
        self._types |= {port.name: port.dtype for port in model.inputs if not port.containers}
        overridable = {port.name for port in model.overridable}
        self._numbers = {
            name: x
            for name, x in model.initializers.items()
            if x.data.size == 1 and name not in overridable and not is_four_bit(x.dtype)
        }
        """Constants that stand in for attributes, such as Dropout's mode or Pow's exponent."""
        self._data = {port.name for port in model.inputs}
        """The values that are sure to be computed on the device."""
        self._passed: set[Hashable] = set()

    def check(self, refusals: Refusals) -> None:
        refused = refusals.values()
        for node in nodes_in(self._model.body):
            if not refused.isdisjoint(node.outputs):
                continue
            if need := lack(node.operator, node.opset, node.attributes):
                refusals.add(need, node.name, node.outputs)
                continue
            with naming(node):
                try:
                    self._check_node(node)
                except UnsupportedError as error:
                    refusals.add(f"{node.operator}: {error}", node.name, node.outputs)

    def _check_node(self, node: Node) -> None:
        types = list(map(self._types.get, node.inputs))
        if place_of(node) == "control":
            check_bodies(node)
        else:
            # A model repeats a few kinds of node many times.
            operands = [(bool(name), name in self._data) for name in node.inputs]
            numbers = [_summary(self._numbers.get(name)) for name in node.inputs]
            attributes = [(name, _summary(value)) for name, value in node.attributes.items()]
            kind = node.operator, node.opset, len(node.outputs), *types, *operands, *numbers
            if (key := (*kind, *attributes)) not in self._passed:
                self._check_operator(node, types)
                self._passed.add(key)
            if not self._data.isdisjoint(node.inputs[: _INPUTS_READ.get(node.operator)]):
                self._data.update(filter(None, node.outputs))
        if self._output_types:
            results = zip(node.outputs, self._output_types(node, types), strict=False)
            self._types.update((name, t) for name, t in results if name and t is not None)

    def _check_operator(self, node: Node, types: list[DType | None]) -> None:
        operator = operator_of(node)
        check_signature(node, *operator.functions, skipped=operator.measure is not None)
        if operator.place == "host":
            return
        with suppress(_Undecided, NotOnHost):
            self._trace(node, lambda name: _Unshaped(self._types.get(name)))
        for helper in operator.functions[1:]:
            with suppress(_Undecided, NotOnHost):
                _try_helper(helper, node, operator)
        read = [name for name in node.inputs[: _INPUTS_READ.get(node.operator)] if name]
        if node.operator != "Identity" and any(
            name in self._model.body.inputs and is_four_bit(self._types.get(name, UINT32))
            for name in read
        ):
            raise UnsupportedError("4-bit integers are supported in weights, but not in inputs")
        if any(t is not None and t == FLOAT64 for t in types) and all(
            name in self._numbers or (name in self._data and name in self._types) for name in read
        ):
            self._check_float64(node)

    def _check_float64(self, node: Node) -> None:
        """Trace the node on scalars, which suits the operators that apply such functions."""
        try:
            results = self._trace(node, lambda name: Input((), self._types.get(name, FLOAT64)))
        except (ModelError, UnsupportedError, NotOnHost):
            return
        for x in ancestry(x for x in results.values() if isinstance(x, Tensor)):
            if isinstance(x, Elementwise) and x.dtype == FLOAT64 and x.function in NOT_IN_FLOAT64:
                raise UnsupportedError(f"Vulkan has no {x.function} of float64")

    def _trace(self, node: Node, stand_in: Callable[[str], Tensor]) -> dict[str, Any]:
        values = {CALL_COUNTER: Input((2,), UINT32)} | {
            name: initializer_tensor(name, self._numbers[name])
            if name in self._numbers
            else stand_in(name)
            for name in filter(None, node.inputs)
        }
        return Tracer(values.__getitem__).results(node, dict(values))


def _try_helper(helper: Callable[..., Any], node: Node, operator: Operator) -> None:
    """An operator may look at a shape before it passes attributes on to a helper."""
    parameters = inspect.signature(helper).parameters.values()
    kinds = [p.annotation for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if not all(kind in (Tensor, Tensor | None) for kind in kinds):
        return
    inputs = [_Unshaped(None) if kind is Tensor else None for kind in kinds]
    given = keywords(node, operator)
    taken = (p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in given)
    helper(*inputs, **{name: given[name] for name in taken})


def _summary(value: object) -> Hashable:
    """Equal only for attributes or constants that an operator would check alike."""
    if isinstance(value, Initializer):
        return value.dtype, value.shape, value.data.size == 1 and np.asarray(value.data).tobytes()
    return repr(value)
