"""Which nodes of a graph to take, and in which parts. Each part becomes one `Session`."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from onnx import TensorProto, TypeProto

from onnx2gpu.provider.graphs import Graph, Node
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

# Rough costs, in units of one elementwise operation on the CPU.
CALL_COST = 100_000
COPY_COST = 4
"""For each element that goes to the device or comes back."""
_HEAVY_COST = 64
"""For each element of the largest tensor of a node that does much with each."""
_HEAVY = re.compile("Conv|MatMul|Gemm|Einsum|Attention|MoE|LSTM|GRU|RNN|FT$|^(If|Loop|Scan)$")
_OPEN_LENGTH = 64
_PACKED = TensorProto.INT4, TensorProto.UINT4


def refusal(graph: Graph, nodes: Sequence[Node], outputs: Iterable[str]) -> str | None:
    """Why the reader does not take a model of these nodes, if it does not."""
    try:
        graph.model(nodes, outputs)
    except (ModelError, UnsupportedError) as error:
        return str(error)
    return None


class Partition:
    """
    Args:
        nodes: All those of the graph, in an order that they can run in.
        outputs: The graph's outputs.
        assigned: The nodes that a provider has already, by position.
    """

    def __init__(
        self, graph: Graph, nodes: list[Node], outputs: Collection[str], assigned: Collection[int]
    ) -> None:
        self._graph, self._nodes, self._outputs = graph, nodes, set(outputs)
        self._writers = {name: at for at, node in enumerate(nodes) for name in node.writes}
        self._readers: dict[str, set[int]] = defaultdict(set)
        for at, node in enumerate(nodes):
            for name in node.reads:
                self._readers[name].add(at)
        self._ours = set(range(len(nodes))).difference(assigned)
        self.refused: dict[int, str] = {}
        """The nodes that we cannot run, by position, and why."""
        self.too_small: list[int] = []
        """Those that are left because the copies would cost more than they save."""

        results = [name for name in outputs if name in self._writers]
        if assigned or refusal(graph, nodes, results):
            for at in sorted(self._ours):
                if reason := refusal(graph, [nodes[at]], nodes[at].writes):
                    self._refuse(at, reason)
        while self._refuse_at_borders() or self._leave_islands():
            pass

    def parts(self) -> list[list[Node]]:
        return [[self._nodes[at] for at in sorted(stage)] for stage in self._stages()]

    def _refuse(self, at: int, reason: str) -> None:
        self._ours.discard(at)
        self.refused[at] = reason

    def _stages(self) -> list[set[int]]:
        """No path may leave a part and come back, so group nodes by how often paths have left."""
        departures: list[int] = []
        stages: dict[int, set[int]] = defaultdict(set)
        for at, node in enumerate(self._nodes):
            sources = [self._writers[name] for name in node.reads if name in self._writers]
            is_ours = at in self._ours
            counts = (departures[x] + (x in self._ours and not is_ours) for x in sources)
            departures.append(max(counts, default=0))
            if is_ours:
                stages[departures[at]].add(at)
        return list(stages.values())

    def _border(self, group: set[int], at: int) -> tuple[list[str], list[str]]:
        """The values by which a node enters its group at run time, and those that leave it."""
        node = self._nodes[at]
        reads = [name for name in node.reads if name not in self._graph.constants]
        return (
            [name for name in reads if self._writers.get(name) not in group],
            [name for name in node.writes if name in self._outputs or self._readers[name] - group],
        )

    def _refuse_at_borders(self) -> bool:
        before = len(self._ours)
        for stage in self._stages():
            for at in stage:
                for names in self._border(stage, at):
                    for name in (name for name in names if not _can_cross(self._graph.types[name])):
                        self._refuse(at, f"only tensors of whole bytes reach a provider: {name!r}")
        return len(self._ours) < before

    def _leave_islands(self) -> bool:
        before = len(self._ours)
        if before == len(self._nodes) and self._outputs & self._writers.keys():
            return False
        for stage in self._stages():
            for island in self._islands(stage):
                if not self._is_worthwhile(island):
                    self._ours -= island
                    self.too_small += island
        return len(self._ours) < before

    def _islands(self, stage: set[int]) -> Iterable[set[int]]:
        """The connected groups of a stage, which is used up."""
        while stage:
            island = [stage.pop()]
            for at in island:  # It grows meanwhile.
                node = self._nodes[at]
                neighbours = {self._writers.get(name, at) for name in node.reads}
                neighbours.update(*(self._readers[name] for name in node.writes))
                island += neighbours & stage
                stage -= neighbours
            yield set(island)

    def _is_worthwhile(self, island: set[int]) -> bool:
        elements, work = self._elements, 0
        inputs: set[str] = set()
        outputs: set[str] = set()
        for at in island:
            node = self._nodes[at]
            largest = max(elements[name] for name in node.reads + node.writes)
            work += largest * (_HEAVY_COST if _HEAVY.search(node.proto.op_type) else 1)
            reads, writes = self._border(island, at)
            inputs.update(reads)
            outputs.update(writes)
        copied = sum(elements[name] for name in inputs | outputs)
        return bool(outputs) and work >= CALL_COST + COPY_COST * copied

    @cached_property
    def _elements(self) -> dict[str, int]:
        """A guess for each value. One of unknown rank is as large as what it was made from."""
        counts = {}
        for name, kind in self._graph.types.items():
            if kind.tensor_type.HasField("shape"):
                lengths = (
                    length.dim_value or _OPEN_LENGTH for length in kind.tensor_type.shape.dim
                )
                counts[name] = math.prod(lengths)
        for node in self._nodes:
            largest = max((counts.setdefault(x, _OPEN_LENGTH**2) for x in node.reads), default=1)
            for name in node.writes:
                counts.setdefault(name, largest)
        return counts


def _can_cross(kind: TypeProto) -> bool:
    return kind.HasField("tensor_type") and kind.tensor_type.elem_type not in _PACKED
