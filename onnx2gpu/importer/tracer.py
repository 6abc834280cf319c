"""Runs a model's operators on tensors instead of data, which builds the graph."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from onnx2gpu.graph.host import NotOnHost, read_ints
from onnx2gpu.graph.sizes import Scope, hint
from onnx2gpu.graph.tensor import Tensor, ancestry, constant, origin
from onnx2gpu.importer import operators as operators  # registers them
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.importer.registry import CONTROL_OPERATORS, Operator, Place, lookup
from onnx2gpu.limits import MAX_ELEMENTS, MAX_RANK, check_limit
from onnx2gpu.model import Body, Initializer, Node
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

# No value of a model has such a name: `model.check_name` refuses this character.
CALL_COUNTER = "\0call"
"""Two words that are new for each run of a plan: the run's number, and random bits."""
MEASURED = "\0size of "


class Opaque:
    """A sequence. A graph can only pass it on, and so serves sequences of any length."""


Traced: TypeAlias = Tensor | Opaque | None


class NeedsHost(Exception):
    """Tracing cannot go on until these values, if any, have been computed and read back."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        self.values = values


class NodeError(ModelError):
    """A node refused its operands. Either the model is at fault, or what it was fed."""

    def __init__(self, message: str, node: str, compared_sizes: bool | None) -> None:
        super().__init__(message)
        self.node = node
        self.compared_sizes = compared_sizes
        """Whether it compared sizes that vary between calls. None if the host ran it."""


def operator_of(node: Node) -> Operator:
    operator = lookup(node.operator, node.opset)
    if operator is None:
        raise UnsupportedError(f"node {node.name!r}: {node.operator!r} is not supported")
    return operator


def place_of(node: Node) -> Place | Literal["control"]:
    return "control" if node.operator in CONTROL_OPERATORS else operator_of(node).place


def keywords(node: Node, operator: Operator) -> dict[str, Any]:
    context = {"opset": node.opset, "output_count": len(node.outputs)}
    return {k: v for k, v in context.items() if k in operator.keywords} | node.attributes


def bind_outputs(node: Node, results: Any) -> dict[str, Any]:
    results = results if isinstance(results, tuple) else (results,)
    if any(node.outputs[len(results) :]):
        raise UnsupportedError(f"only {len(results)} outputs are supported")
    return {name: result for name, result in zip(node.outputs, results, strict=False) if name}


@contextmanager
def naming(node: Node) -> Iterator[None]:
    """Name the node in a refusal that is the model's fault, whatever it is fed."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(_about(node, error)) from None


@contextmanager
def blaming(node: Node, scope: Scope | None = None) -> Iterator[None]:
    """Likewise during a run. `scope` has the open sizes, if the node is being traced."""
    comparisons = scope and scope.comparisons
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(_about(node, error)) from None
    except NodeError as error:  # of a node in its body
        raise NodeError(_about(node, error), error.node, error.compared_sizes) from None
    except ModelError as error:
        compared_sizes = None if scope is None else scope.comparisons != comparisons
        raise NodeError(_about(node, error), node.name, compared_sizes) from None


def _about(node: Node, error: Exception) -> str:
    return f"node {node.name!r} ({node.operator}): {error}"


class Tracer:
    """`outer` gives the values that were not computed by a traced node, or raises `KeyError`."""

    def __init__(self, outer: Callable[[str], Traced], scope: Scope | None = None) -> None:
        self.values: dict[str, Traced] = {}
        self._outer, self._scope = outer, scope

    def __getitem__(self, name: str) -> Traced:
        return self.values[name] if name in self.values else self._outer(name)

    def trace(self, node: Node) -> None:
        """Raises `NeedsHost` if the node cannot be part of this graph."""
        if node.operator == "If":
            return self._trace_branch(node)
        if place_of(node) != "device":
            raise NeedsHost({})
        inputs = {name: self[name] for name in node.inputs if name}
        token = origin.set(node.name)
        try:
            with blaming(node, self._scope):
                results = self.results(node, inputs)
                for result in results.values():
                    _check_size(result)
        except NotOnHost as missing:
            raise NeedsHost(_sources(missing.tensor, inputs)) from None
        finally:
            origin.reset(token)
        self.values.update(results)

    def results(self, node: Node, inputs: dict[str, Traced]) -> dict[str, Any]:
        """Apply a node's operator. What it measures first is added to `inputs`."""
        operator = operator_of(node)
        for name, value in inputs.items():
            if not isinstance(value, Tensor) and not operator.takes_containers:
                kind = "an empty optional" if value is None else "a sequence"
                raise ModelError(f"its input {name!r} is {kind}, not a tensor")
        arguments = [inputs.get(name) for name in node.inputs]
        options = keywords(node, operator)
        for key, value in options.items():
            if isinstance(value, Initializer):
                options[key] = initializer_tensor(f"\0{key} of {node.outputs}", value)
        if "call" in operator.keywords:
            options["call"] = _call_of(node, self[CALL_COUNTER])
        if operator.measure:
            # Exporters repeat a node for each use of a mask, and one round trip serves them all.
            name = MEASURED + repr((node.operator, node.inputs, node.attributes))
            try:
                inputs[name] = self[name]
            except KeyError:
                inputs[name] = operator.measure(*arguments, **options)
            arguments.insert(0, inputs[name])
        return bind_outputs(node, operator.function(*arguments, **options))

    def _trace_branch(self, node: Node) -> None:
        """Inline the branch that is taken, if the host can tell which."""
        condition = self[node.inputs[0]]
        try:
            with blaming(node, self._scope):
                if not isinstance(condition, Tensor) or condition.size != 1:
                    raise ModelError("its condition must be a tensor of one element")
                (taken,) = read_ints(condition)
        except NotOnHost as missing:
            raise NeedsHost({node.inputs[0]: missing.tensor}) from None
        branch: Body = node.attributes["then_branch" if taken else "else_branch"]
        for inner in branch.nodes:
            self.trace(inner)
        with blaming(node, self._scope):
            self.values.update(bind_outputs(node, tuple(self[name] for name in branch.outputs)))


def _call_of(node: Node, call: Traced) -> Tensor:
    """Give each node random bits of its own."""
    assert isinstance(call, Tensor)
    return call ^ constant([0, zlib.crc32(ascii(node.outputs).encode())], call.dtype)


def _sources(tensor: Tensor, inputs: dict[str, Traced]) -> dict[str, Tensor]:
    """The nearest of a node's inputs that a tensor derives from."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    is_input = set(tensors.values()).__contains__
    found = {tensor} if is_input(tensor) else set(ancestry([tensor], is_input))
    return {name: x for name, x in tensors.items() if x in found}


def _check_size(value: Traced) -> None:
    if isinstance(value, Tensor):
        check_limit(value.rank, MAX_RANK, f"a rank of {value.rank}")
        if value.size > MAX_ELEMENTS:
            check_limit(hint(value.size), MAX_ELEMENTS, f"a tensor of {list(value.shape)} elements")
