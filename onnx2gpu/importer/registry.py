"""The table of operators that are implemented natively.

An operator is a function. Its positional parameters are the node's inputs (None where one is
left out), and its keyword-only parameters are the node's attributes.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Place: TypeAlias = Literal["device", "host"]

CONTEXT = frozenset({"opset", "output_count", "call"})
"""Keyword parameters that describe the node and are not attributes."""

CONTROL_OPERATORS = frozenset(
    {"If", "Loop", "Scan", "ConcatFromSequence", "SplitToSequence"}
    | {f"Sequence{verb}" for verb in ("At", "Construct", "Empty", "Erase", "Insert", "Length")}
)
"""Those that build no graph. A trace ends before them, and `execution/control/` runs them."""


@dataclass(frozen=True)
class Operator:
    name: str
    since: int
    function: Callable[..., Any]
    place: Place
    measure: Callable[..., Any] | None
    keywords: frozenset[str]
    wide: bool

    @property
    def attributes(self) -> frozenset[str]:
        # ONNX Runtime's domain has one version, and uses "opset" as the name of an attribute.
        ordinary = {"opset"} if self.name.startswith("com.microsoft.") else set()
        return self.keywords - (CONTEXT - ordinary)


OPERATORS: dict[str, list[Operator]] = {}
"""For each name, its implementations from the newest opset down."""


def operator(
    *names: str,
    since: int = 1,
    place: Place = "device",
    measure: Callable[..., Any] | None = None,
    like: Callable[..., Any] | None = None,
    wide: bool = False,
) -> Callable[[Function], Function]:
    """Register a function for operators from opset `since` until a later registration.

    On the "device", it takes and returns `Tensor`s. If the shape of its result depends on data,
    `measure` takes the same arguments and returns a small tensor; that is computed first, and
    passed before the inputs, readable on the host.

    On the "host", it takes and returns NumPy arrays: this is for what is sequential by nature.

    It also takes the keywords of `like`, a function that it passes them on to. If it is
    `wide`, its kernels never use half precision.
    """

    def register(function: Function) -> Function:
        signatures = [inspect.signature(item) for item in (function, like) if item is not None]
        parameters = [p for signature in signatures for p in signature.parameters.values()]
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for name in names:
            versions = OPERATORS.setdefault(name, [])
            versions.append(Operator(name, since, function, place, measure, keywords, wide))
            versions.sort(key=lambda version: -version.since)
        return function

    return register


def lookup(name: str, opset: int) -> Operator | None:
    return next((version for version in OPERATORS.get(name, ()) if version.since <= opset), None)
