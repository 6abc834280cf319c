"""Sizes as plain data, and as a Python function, so that a new shape costs microseconds."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnx2gpu.graph.sizes import Atom, Call, Scope, Size, Symbol, doubled_until, group, terms_of

Polynomial: TypeAlias = tuple[tuple[int, ...], ...]
"""A sum of terms, each a coefficient and then the numbers of the variables that multiply it."""
Evaluate: TypeAlias = Callable[[Sequence[Any]], tuple[Any, ...] | None]

_INLINE: dict[Callable[..., Any], str] = {
    operator.floordiv: "({}) // ({})",
    operator.mod: "({}) % ({})",
    group: "{}",
}
_FAILS = {">=": "<", "==": "!=", "!=": "=="}


def float_bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


def double_bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


FUNCTIONS = {f.__name__: f for f in (*_INLINE, min, max, doubled_until, float_bits, double_bits)}
"""What formulas may call, besides a `size_arithmetic.ScalarFunction`."""


@dataclass(frozen=True)
class Definition:
    """Gives the next variable its value."""

    function: Callable[..., Any]
    arguments: tuple[Polynomial, ...]


@dataclass(frozen=True)
class Guard:
    polynomial: Polynomial
    relation: str
    """To zero."""


@dataclass(frozen=True)
class Formulas:
    """A straight-line program, whose first variables are the symbols."""

    symbols: int
    steps: tuple[Definition | Guard, ...]
    """In order, because an earlier guard may be what keeps a later divisor from being zero."""
    results: tuple[Polynomial, ...]

    def compiled(self) -> Evaluate:
        """A function from the symbols' values to the results, or to None if a guard fails.

        Its source is made of numbers alone, and so holds no text from a model or a file.
        """
        count, namespace = self.symbols, dict[str, Any]()
        lines = [f"[{', '.join(f'v{number}' for number in range(count))}] = symbols"]
        for step in self.steps:
            if isinstance(step, Guard):
                lines.append(f"if {_text(step.polynomial)} {_FAILS[step.relation]} 0: return None")
                continue
            arguments = list(map(_text, step.arguments))
            if step.function in _INLINE:
                lines.append(f"v{count} = {_INLINE[step.function].format(*arguments)}")
            else:
                namespace[f"f{count}"] = step.function
                lines.append(f"v{count} = f{count}({', '.join(arguments)})")
            count += 1
        lines.append(f"return ({''.join(f'{_text(result)}, ' for result in self.results)})")
        exec("\n    ".join(["def evaluate(symbols):", *lines]), namespace)
        evaluate: Evaluate = namespace["evaluate"]
        return evaluate


def _text(polynomial: Polynomial) -> str:
    terms = (
        "*".join([*[f"{c:d}"] * (c != 1 or not factors), *(f"v{number:d}" for number in factors)])
        for c, *factors in polynomial
    )
    return " + ".join(terms) or "0"


class FormulaTable:
    """Numbers the distinct sizes that the host will have to evaluate."""

    def __init__(self) -> None:
        self.sizes: dict[Size, int] = {}

    def add(self, size: Size) -> int:
        """Its place among the results."""
        return self.sizes.setdefault(size, len(self.sizes))

    def formulas(self, scope: Scope) -> Formulas:
        steps: list[Definition | Guard] = []
        numbers: dict[Atom, int] = {}

        def number(atom: Atom) -> int:
            if isinstance(atom, Symbol):
                return atom.order
            if atom not in numbers:
                assert isinstance(atom, Call)
                steps.append(Definition(atom.function, tuple(map(polynomial, atom.arguments))))
                numbers[atom] = len(scope.symbols) + len(numbers)
            return numbers[atom]

        def polynomial(size: Size) -> Polynomial:
            return tuple((int(c), *map(number, m)) for m, c in terms_of(size).items())

        for size, relation in scope.guards:
            steps.append(Guard(polynomial(size), relation))
        results = tuple(map(polynomial, self.sizes))
        return Formulas(len(scope.symbols), tuple(steps), results)
