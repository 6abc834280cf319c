"""Turns sizes into a Python function, so that a new shape costs microseconds.

The generated source holds numbers and numbered names only, never text from a model.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from onnx2gpu.graph.sizes import Atom, Call, Scope, Size, Symbol, group, terms_of

Formulas = Callable[[Sequence[Any]], list[Any] | None]

_INLINE: dict[Callable[..., Any], str] = {
    operator.floordiv: "({}) // ({})",
    operator.mod: "({}) % ({})",
    group: "{}",
}


def compile_formulas(scope: Scope, sizes: Sequence[Size]) -> Formulas:
    """Make a function from the symbols' values to those of `sizes`, or None if a guard fails."""
    lines: list[str] = []
    names: dict[Atom, str] = {}
    functions: dict[str, Any] = {}

    def name(atom: Atom) -> str:
        if atom not in names:
            if isinstance(atom, Call):
                arguments = [text(argument) for argument in atom.arguments]
                if atom.function in _INLINE:
                    formula = _INLINE[atom.function].format(*arguments)
                else:
                    functions[f"f{len(names)}"] = atom.function
                    formula = f"f{len(names)}({', '.join(arguments)})"
            else:
                assert isinstance(atom, Symbol)
                formula = f"symbols[{atom.order}]"
            names[atom] = f"a{len(names)}"
            lines.append(f"{names[atom]} = {formula}")
        return names[atom]

    def text(size: Size) -> str:
        products = (
            "*".join([*([str(c)] if c != 1 or not monomial else []), *map(name, monomial)])
            for monomial, c in terms_of(size).items()
        )
        return " + ".join(products) or "0"

    # In order, because an earlier guard may be what keeps a later divisor from being zero.
    for size, relation in scope.guards:
        lines.append(f"if not {text(size)} {relation} 0: return None")
    lines.append(f"return [{', '.join(map(text, sizes))}]")
    exec("\n    ".join(["def formulas(symbols):", *lines]), functions)
    return functions["formulas"]  # type: ignore[no-any-return]
