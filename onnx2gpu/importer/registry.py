"""The table of operators that are implemented natively.

An operator is a function. Its positional parameters are the node's inputs (None where one is
left out), and its keyword-only parameters are the node's attributes.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Place: TypeAlias = Literal["device", "host"]

_PAST_ALL_OPSETS = 1 << 63

CONTEXT = frozenset({"opset", "output_count", "call"})
"""Keyword parameters that describe the node and are not attributes."""

CONTROL_OPERATORS = frozenset(
    {"If", "Loop", "Scan", "ConcatFromSequence", "SplitToSequence"}
    | {f"Sequence{verb}" for verb in ("At", "Construct", "Empty", "Erase", "Insert", "Length")}
)
"""Those that build no graph. A trace ends before them, and `execution/control/` runs them."""
FIRST_SCAN_WITHOUT_BATCHES = 9


@dataclass(frozen=True)
class Operator:
    name: str
    opsets: range
    functions: tuple[Callable[..., Any], ...]
    """Its own, and any that this passes keywords on to."""
    place: Place
    measure: Callable[..., Any] | None
    keywords: frozenset[str]
    takes_containers: bool

    @property
    def function(self) -> Callable[..., Any]:
        return self.functions[0]

    @cached_property
    def attributes(self) -> frozenset[str]:
        # ONNX Runtime's domain has one version, and uses "opset" as the name of an attribute.
        ordinary = {"opset"} if self.name.startswith("com.microsoft.") else set()
        return self.keywords - (CONTEXT - ordinary)


OPERATORS: dict[str, list[Operator]] = {}
"""For each name, its implementations in the order that `lookup` tries them."""


def operator(
    *names: str,
    since: int = 1,
    before: int = _PAST_ALL_OPSETS,
    place: Place = "device",
    measure: Callable[..., Any] | None = None,
    like: Callable[..., Any] | None = None,
    takes_containers: bool = False,
) -> Callable[[Function], Function]:
    """Register a function for operators from opset `since` until a later registration.

    One that ends `before` an opset is an early form, and goes before those that do not end.

    On the "device", it takes and returns `Tensor`s. If the shape of its result depends on data,
    `measure` takes the same arguments and returns a small tensor; that is computed first, and
    passed before the inputs, readable on the host.

    On the "host", it takes and returns NumPy arrays: this is for what is sequential by nature.

    It also takes the keywords of `like`, a function that it passes them on to. If it
    `takes_containers`, an input may be a sequence or an empty optional.
    """

    def register(function: Function) -> Function:
        functions: tuple[Callable[..., Any], ...] = (
            (function,) if like is None else (function, like)
        )
        signatures = [inspect.signature(item) for item in functions]
        parameters = [p for signature in signatures for p in signature.parameters.values()]
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        details = range(since, before), functions, place, measure, keywords, takes_containers
        for name in names:
            versions = OPERATORS.setdefault(name, [])
            versions.append(Operator(name, *details))
            versions.sort(key=lambda version: (version.opsets.stop, -version.opsets.start))
        return function

    return register


def lookup(name: str, opset: int) -> Operator | None:
    return next((version for version in OPERATORS.get(name, ()) if opset in version.opsets), None)


def lack(name: str, opset: int, attributes: Iterable[str]) -> str | None:
    """Name what keeps a node from running as it is, if anything does."""
    if name in CONTROL_OPERATORS:
        return None
    if (found := lookup(name, opset)) is None:
        return name
    known = found.attributes
    return next(
        (f"{name} with the attribute {key}" for key in attributes if key not in known), None
    )
