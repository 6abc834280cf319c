"""Checks that a node has the inputs and attributes that its operator's function takes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.importer.registry import CONTEXT
from onnx2gpu.model import Body, Initializer, Node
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
