"""Names and numbers as people read them."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey rather than show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any"
    return "[" + ", ".join("?" if length is None else str(length) for length in shape) + "]"


def amount_text(amount: float, unit: str = "") -> str:
    """Three digits and a decimal prefix, such as "12.5 MB"."""
    prefixes = ["", "k", "M", "G", "T"]
    while round(amount) >= 1000 and len(prefixes) > 1:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}".rstrip()


def time_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def names_text(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
