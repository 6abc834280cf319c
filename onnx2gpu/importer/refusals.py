"""Collecting all that a model needs and we lack, for one message."""

from collections.abc import Iterable

from onnx2gpu.importer.text import one_line
from onnx2gpu_runtime.errors import UnsupportedError

_NAMES_SHOWN = 5


class Refusals:
    def __init__(self) -> None:
        self._entries: list[tuple[str, str, tuple[str, ...]]] = []

    def add(self, need: str, name: str, values: Iterable[str]) -> None:
        """Record that `values`, of the node or tensor `name`, cannot be had without `need`."""
        self._entries.append((one_line(need), name, tuple(values)))

    def values(self) -> set[str]:
        return {value for _, _, values in self._entries for value in values if value}

    def raise_if_needed(self, live: set[str] | None = None) -> None:
        """Raise for what the `live` values need, or for all of it."""
        names_by_need: dict[str, dict[str, None]] = {}
        for need, name, values in self._entries:
            if live is None or not live.isdisjoint(values):
                names_by_need.setdefault(need, {})[name] = None
        if names_by_need:
            needs = [f"{need} ({_listed([*names])})" for need, names in names_by_need.items()]
            raise UnsupportedError(f"the model uses what is not supported: {'; '.join(needs)}")


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"at {', '.join(map(repr, names[:_NAMES_SHOWN]))}{rest}"
