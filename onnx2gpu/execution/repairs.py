"""Which nodes of a session have turned out to need float32."""

import logging
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnx2gpu.importer.registry import lookup
from onnx2gpu.model import Body, bodies_of
from onnx2gpu.planner.options import Options

logger = logging.getLogger("onnx2gpu")


class Repairs:
    def __init__(self, body: Body, options: Options) -> None:
        self.options = replace(options, wide=options.wide.union(_wide_nodes(body)))
        """What new plans are compiled with."""
        self._lock = threading.Lock()

    def widen(self, nodes: Iterable[str], already_wide: frozenset[str]) -> None:
        """Use float32 from now on for nodes that failed in a plan with others `already_wide`."""
        wide = frozenset(nodes)
        logger.info("Half precision is too narrow for %s: using float32 there", sorted(wide))
        # If they were wide already, the cause lies elsewhere, and only float32 is sure to end.
        self.adopt(wide, half=not wide <= already_wide)

    def adopt(self, wide: frozenset[str], half: bool) -> None:
        with self._lock:
            old = self.options
            self.options = replace(old, half=old.half and half, wide=old.wide | wide)


def _wide_nodes(body: Body) -> Iterator[str]:
    for node in body.nodes:
        if (operator := lookup(node.operator, node.opset)) and operator.wide:
            yield node.name
        for inner in bodies_of(node):
            yield from _wide_nodes(inner)
