"""Which nodes of a session need float32: those that their use shows to, and those that fail."""

import logging
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx2gpu.importer.operator_kinds import Need
from onnx2gpu.importer.uses import Uses
from onnx2gpu.model import Model
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.plan import Status

logger = logging.getLogger("onnx2gpu")

_REACHES = Need.RANGE, Need.DIGITS, None
"""How far each try of one run widens: to the next products, the next normalisations, the end.

A value out of range hides those after it. One kernel a try would take as many plans as kernels.
"""
_CAUSES = Status.OVERFLOW, Status.UNDERFLOW, Status.MAGNIFIED


class Failure(NamedTuple):
    """What a dispatch reported."""

    nodes: Sequence[str]
    """The last has its result."""
    words: Sequence[int]

    @property
    def needs_float32(self) -> bool:
        return any(self.words[cause] for cause in _CAUSES)


class Repairs:
    def __init__(self, model: Model, options: Options) -> None:
        self._uses = Uses(model)
        self._foreseen = options.wide | self._uses.wide_nodes(options.half)
        self.options = replace(options, wide=self._foreseen)
        """What new plans are compiled with."""
        self._lock = threading.Lock()

    @property
    def repaired(self) -> frozenset[str]:
        """The nodes that only running the model showed to need float32."""
        return self.options.wide - self._foreseen

    def after_run(self, failures: Iterable[Failure], tries: int) -> frozenset[str]:
        """Widen for dispatches that failed in a run with so many `tries` before it.

        Returns the nodes.
        """
        failed = [failure for failure in failures if failure.needs_float32]
        nodes = frozenset(name for failure in failed for name in failure.nodes)
        if tries >= len(_REACHES):
            return self._widen(nodes, (node.name for node in self._uses.flow.nodes), half=False)
        magnified = [x for x in failed if x.words[Status.MAGNIFIED]]
        # Such a check goes silent once its operand is in float32, so it has no second try.
        before = self._uses.before((name for x in magnified for name in x.nodes), Need.DIGITS)
        out_of_range = (x for x in failed if x.words[Status.OVERFLOW] or x.words[Status.UNDERFLOW])
        after = self._uses.after((x.nodes[-1] for x in out_of_range), _REACHES[tries])
        return self._widen(nodes, before | after)

    def for_weights(self, nodes: Collection[str]) -> None:
        """Widen nodes whose weights do not fit, and their operands, which those may magnify.

        So are the next products, whose tiny weights may meet huge results.
        """
        # If they were wide already, the cause lies elsewhere, and only float32 is sure to end.
        half = not self.options.wide.issuperset(nodes)
        self._widen(frozenset(nodes), self._uses.around(nodes), half)

    def adopt(self, wide: frozenset[str], half: bool) -> None:
        with self._lock:
            old = self.options
            self.options = replace(old, half=old.half and half, wide=old.wide | wide)

    def _widen(
        self, failed: frozenset[str], others: Iterable[str], half: bool = True
    ) -> frozenset[str]:
        wide = self._uses.with_magnified(failed.union(others))
        message = "Half precision is too narrow for %s: using float32 there and in %d nodes nearby"
        logger.info(message, sorted(failed), len(wide - failed - self.options.wide))
        self.adopt(wide, half)
        return wide
