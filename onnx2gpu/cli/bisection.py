"""Finds the node of an ONNX model at which a wrong result begins.

Each trial cuts the model off after one node. Making every tensor an output instead would undo
the fusion that may be at fault.
"""

from collections.abc import Callable, Iterable, Iterator

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto


class Bisection:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._nodes: list[NodeProto] = list(model.graph.node)
        self._producers = {
            name: number for number, node in enumerate(self._nodes) for name in node.output if name
        }

    def first_wrong(self, output: str, is_wrong: Callable[[ModelProto], bool]) -> NodeProto | None:
        """A node behind `output` whose result is wrong, although all that leads to it is right.

        `is_wrong` is given models that end at one node, and whose outputs have no types yet.
        """
        if output not in self._producers:
            return None
        wrong = self._producers[output]
        suspects = self._ancestry([wrong]) - {wrong}
        while suspects:
            middle = sorted(suspects)[len(suspects) // 2]
            if is_wrong(self._cut_after(middle)):
                wrong = middle
                suspects &= self._ancestry([middle]) - {middle}
            else:
                suspects -= self._ancestry([middle])
        return self._nodes[wrong]

    def _ancestry(self, numbers: Iterable[int]) -> set[int]:
        """These nodes, and all that they depend on."""
        found, waiting = set(), list(numbers)
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                read = _names_read(self._nodes[number])
                waiting += [self._producers[name] for name in read if name in self._producers]
        return found

    def _cut_after(self, number: int) -> ModelProto:
        cut = ModelProto()
        cut.CopyFrom(self._model)
        del cut.graph.node[:], cut.graph.output[:]
        cut.graph.node.extend(self._nodes[kept] for kept in sorted(self._ancestry([number])))
        cut.graph.output.extend(ValueInfoProto(name=n) for n in self._nodes[number].output if n)
        return cut


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        body: GraphProto = attribute.g
        yield from (output.name for output in body.output)
        for inner in body.node:
            yield from _names_read(inner)
