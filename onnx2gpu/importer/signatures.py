"""Checks that a node has the inputs and attributes that its operator's function takes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.importer.registry import CONTEXT, FIRST_SCAN_WITHOUT_BATCHES
from onnx2gpu.model import Body, Initializer, Node, bodies_of
from onnx2gpu_runtime.errors import ModelError

_STORED_AS: dict[object, type | UnionType] = {
    int: int,
    float: float | int,
    str: str,
    Tensor: Initializer,
    Initializer: Initializer,
    Body: Body,
    NoneType: NoneType,
}
"""For the annotation of an attribute, what a `Node` may hold."""


@dataclass(frozen=True)
class _Parameters:
    inputs: list[inspect.Parameter]
    rest: inspect.Parameter | None
    """That which takes any further inputs."""
    attributes: dict[str, inspect.Parameter]


def check_signature(node: Node, *functions: Callable[..., Any], skipped: int = 0) -> None:
    """The first function takes the inputs, after `skipped` other arguments. All take attributes."""
    parameters = _parameters(functions, skipped)
    if problem := _input_problem(node, parameters) or _attribute_problem(node, parameters):
        raise ModelError(f"it {problem}")


def check_bodies(node: Node) -> None:
    """The bodies of a control operator must take what it passes, and give what it returns."""
    passed, returned = len(node.inputs), len(node.outputs)
    if node.operator == "Loop":  # with a counter and a condition, and the latter comes back
        passed = max(passed, 2)
        returned = max(returned + 1, passed - 1)
    elif node.operator == "Scan":
        passed -= node.opset < FIRST_SCAN_WITHOUT_BATCHES  # which has their lengths as an input
        if (scanned := node.attributes.get("num_scan_inputs")) not in range(1, passed + 1):
            raise ModelError(f"num_scan_inputs is {scanned}, with {passed} inputs")
        returned = max(returned, passed - node.attributes["num_scan_inputs"])
    else:
        passed = 0
    for body in bodies_of(node):
        if len(body.inputs) != passed:
            raise ModelError(f"its body has {len(body.inputs)} inputs, not {passed}")
        if len(body.outputs) < returned:
            raise ModelError(f"its body has {len(body.outputs)} outputs, but needs {returned}")
        empty_outputs = node.attributes.get("empty_outputs")
        if isinstance(empty_outputs, list) and len(empty_outputs) != len(body.outputs):
            raise ModelError("its empty_outputs do not match its body")


@cache
def _parameters(functions: Sequence[Callable[..., Any]], skipped: int) -> _Parameters:
    each = [list(inspect.signature(function).parameters.values()) for function in functions]
    return _Parameters(
        [p for p in each[0] if p.kind is p.POSITIONAL_OR_KEYWORD][skipped:],
        next((p for p in each[0] if p.kind is p.VAR_POSITIONAL), None),
        {p.name: p for own in reversed(each) for p in own if p.kind is p.KEYWORD_ONLY},
    )


def _input_problem(node: Node, parameters: _Parameters) -> str | None:
    count, most = len(node.inputs), len(parameters.inputs)
    least = sum(p.default is p.empty for p in parameters.inputs)
    if count < least:
        return f"has {count} inputs, but must have at least {least}"
    if count > most and parameters.rest is None:
        return f"has {count} inputs, but must have at most {most}"
    for index, name in enumerate(node.inputs):
        parameter = parameters.inputs[index] if index < most else parameters.rest
        if not name and parameter and parameter.annotation is Tensor:
            return f"leaves out input {index}, which is required"
    return None


def _attribute_problem(node: Node, parameters: _Parameters) -> str | None:
    for name, value in node.attributes.items():
        if name not in parameters.attributes:
            return f"has the unknown attribute {name!r}"
        if not _fits(value, parameters.attributes[name].annotation):
            return f"has the attribute {name!r} in the wrong type"
    for name, parameter in parameters.attributes.items():
        if parameter.default is parameter.empty and name not in (*CONTEXT, *node.attributes):
            return f"lacks the required attribute {name!r}"
    return None


def _fits(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is UnionType:
        return any(_fits(value, choice) for choice in get_args(annotation))
    if get_origin(annotation) is Sequence:
        return isinstance(value, list) and all(_fits(x, *get_args(annotation)) for x in value)
    return isinstance(value, _STORED_AS.get(annotation, object))
