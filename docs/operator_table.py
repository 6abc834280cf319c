"""Rewrite the table at the end of operators.md: `python -m docs.operator_table`."""

from collections import defaultdict
from pathlib import Path

from onnx import defs

import onnx2gpu.importer.operators  # noqa: F401  (fills the registry)
from onnx2gpu.importer.registry import CONTROL_OPERATORS, OPERATORS

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- The rest is written by `python -m docs.operator_table`. -->\n"
OPSET = 29
"""Fixed, so that a new release of onnx does not change the table."""

_DEVICE, _FUNCTION = "On the device", "Through ONNX's function body"
_HOST, _CONTROL, _REFUSED = "On the host", "Directed by the host", "Refused"
_PLACES = {"device": _DEVICE, "host": _HOST}


def support() -> dict[str, str]:
    """How each operator of the standard domain or of the registry runs."""
    ways = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not schema.domain and schema.since_version <= OPSET:
            has_body = schema.has_function or schema.has_context_dependent_function
            ways[schema.name] = _FUNCTION if has_body else _REFUSED
    ways["Constant"] = _DEVICE  # The reader makes it a weight.
    ways |= dict.fromkeys(CONTROL_OPERATORS, _CONTROL)
    return ways | {name: _PLACES[versions[0].place] for name, versions in OPERATORS.items()}


def table() -> str:
    groups = defaultdict(list)
    for name, way in sorted(support().items()):
        domain, _, short = name.rpartition(".")
        groups[domain, way].append(short)
    order = [_DEVICE, _FUNCTION, _CONTROL, _HOST, _REFUSED]
    lines = ["| Domain | How | Count | Operators |", "|---|---|--:|---|"]
    for domain, way in sorted(groups, key=lambda key: (key[0], order.index(key[1]))):
        names, title = groups[domain, way], domain or f"ONNX, to opset {OPSET}"
        lines.append(f"| {title} | {way} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return PAGE.read_text("utf-8").split(MARK)[0] + MARK + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
