"""Finds what must stay in float32 under fp16, from how the model uses each value.

It reads operators and not a traced graph, so it needs no shapes and sees across control flow.
A use passes its `Need` upstream, until a node absorbs it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from onnx2gpu.graph.dtypes import FLOAT32, is_float, is_integer
from onnx2gpu.graph.half import MAX_GAIN, has_huge_value, has_tiny_channel
from onnx2gpu.importer import operator_kinds as kinds
from onnx2gpu.importer.operator_kinds import Need
from onnx2gpu.model import Model, Node
from onnx2gpu.model.dataflow import Dataflow
from onnx2gpu_runtime.plan import Array

_INTEGER_TYPES = frozenset({2, 3, 4, 5, 6, 7, 12, 13, 21, 22})
"""As ONNX numbers them."""
_SCALES = ("Mul", "Div")
_SPREADS = frozenset({"ReduceMean", "ReduceL2", "ReduceSumSquare", "Sqrt", "Pow"})
_EPSILON = 1e-5
"""The default of the normalisations."""


class Uses:
    def __init__(self, model: Model) -> None:
        self.model, self.flow = model, Dataflow(model.body)
        self._dtypes = {port.name: port.dtype for port in model.inputs}
        self._dtypes |= {name: constant.dtype for name, constant in model.initializers.items()}
        self.roots = {name: name for name in self._dtypes}
        """For each value that only rearranges an input or a constant, the name of that."""
        self._given = {name for name, dtype in self._dtypes.items() if is_float(dtype)}
        """The float inputs and constants, and what is computed from those alone by arithmetic."""
        self._statistics: dict[str, set[str]] = {}
        """For the results of reductions and of arithmetic on them, the operators on the way."""
        self._absorbed = {x: kinds.absorbs(node, x) for x, node in self.flow.producer.items()}
        for node in self.flow.nodes:
            if node.inputs and node.outputs:
                self._classify(node)
        self._hidden = self._hidden_layers()

    def wide_nodes(self, half: bool) -> frozenset[str]:
        """The nodes that need float32. Without `half`, only declared float16 is at stake."""
        transforms = (x.name for x in self.flow.nodes if x.operator in kinds.FOURIER_TRANSFORMS)
        wide = self.flow.node_names(self.wide_values(half)).union(transforms)
        return self.with_magnified(wide) if half else wide

    def wide_values(self, half: bool) -> set[str]:
        needy = {need: list[str]() for need in Need}
        for node in self.flow.nodes:
            if positions := self._positions(node):
                needy[Need.DIGITS] += positions
            elif node.operator in kinds.LOGARITHMS:
                needy[Need.RATIOS] += node.inputs
            elif half:
                for value, need in self._magnified(node):
                    needy[need].append(value)
        values = self._tiny_channels_that_count() | self._tiny_after_huge() if half else set()
        for need, first in needy.items():
            values |= self.flow.upstream(first, self.absorbs(need))
        return values

    def before(self, names: Iterable[str], need: Need) -> frozenset[str]:
        """The nodes that a need of these ones' inputs reaches."""
        inputs = (x for node in self._named(names) for x in node.inputs)
        return self.flow.node_names(self.flow.upstream(inputs, self.absorbs(need)))

    def after(self, names: Iterable[str], need: Need | None) -> frozenset[str]:
        """The nodes from these ones up to those that absorb a need, or else to the end."""
        outputs = (x for node in self._named(names) for x in node.outputs)
        return self.flow.node_names(self.flow.downstream(outputs, self.absorbs(need)))

    def around(self, names: Collection[str]) -> frozenset[str]:
        """The nodes on both sides of these, up to the nearest products."""
        return self.before(names, Need.RANGE) | self.after(names, Need.RANGE)

    def with_magnified(self, wide: frozenset[str]) -> frozenset[str]:
        """These nodes, and those around any whose weights are huge.

        Rounding to half finds such weights, but those of a node in float32 are never rounded.
        """
        new = wide
        while huge := [node.name for node in self._named(new) if self._has_huge_weights(node)]:
            new = self.around(huge) - wide
            wide |= new
        return wide

    def absorbs(self, need: Need | None) -> Callable[[str], bool]:
        """A test of whether a need of a value ends at the node that computes it."""
        if need is None:
            return lambda _: False
        hidden = self._hidden if need > Need.RANGE else ()
        return lambda value: value in hidden or self._absorbed.get(value, Need.NONE) >= need

    def _named(self, names: Iterable[str]) -> Iterator[Node]:
        wanted = set(names)
        return (node for node in self.flow.nodes if node.name in wanted)

    def _classify(self, node: Node) -> None:
        operator, first = node.operator, node.inputs[0]
        if operator in kinds.MOVES:
            operands = [first]
            if first in self.roots:
                self.roots |= dict.fromkeys(node.outputs, self.roots[first])
        elif operator in kinds.ARITHMETIC:
            operands = [x for x in node.inputs if x]
        else:
            if operator.startswith("Reduce"):
                self._statistics[node.outputs[0]] = {operator}
            return
        if self._given.issuperset(operands):
            self._given.update(node.outputs)
        elif statistics := [self._statistics[x] for x in operands if x in self._statistics]:
            others = (x for x in operands if x not in self._statistics)
            if all(self.roots.get(x) in self.model.initializers for x in others):
                self._statistics[node.outputs[0]] = {operator}.union(*statistics)
            elif operator in _SCALES and any(map(_is_deviation, statistics)):
                self._absorbed[node.outputs[0]] = Need.DIGITS  # a normalisation, spelled out

    def _hidden_layers(self) -> set[str]:
        """The activations between a normalisation and a product, where a need for digits ends.

        They carry the errors of the layers before that normalisation, so float32 would gain little.
        A need for range goes on, as their small channels are those of the product before them.
        """
        flow, operators = self.flow, {x: node.operator for x, node in self.flow.producer.items()}
        ends = {x for x, need in self._absorbed.items() if need is Need.DIGITS}
        normal = {
            x for x in ends if operators[x] in kinds.NORMALIZATIONS or operators[x] in _SCALES
        }
        return {
            x
            for x in flow.downstream(normal, (ends - normal).__contains__)
            if operators.get(x) in kinds.ACTIVATIONS
            and any(operators.get(y) in kinds.WEIGHTS for y in flow.readers.get(x, ()))
        }

    def _positions(self, node: Node) -> Sequence[str]:
        """The inputs that need their digits."""
        if node.operator == "Cast":
            return node.inputs if node.attributes.get("to") in _INTEGER_TYPES else ()
        if node.operator == "CastLike" and (like := self.roots.get(node.inputs[-1])):
            return node.inputs[:1] if is_integer(self._dtypes[like]) else ()
        return kinds.inputs_at(node, kinds.POSITIONS)

    def _magnified(self, node: Node) -> Iterator[tuple[str, Need]]:
        """The inputs whose underflow a node would make visible."""
        inputs, epsilon = node.inputs, node.attributes.get("epsilon", _EPSILON)
        for value, factor in self._huge_factors(node):
            yield value, Need.RANGE
            if factor.size > 1:  # Uneven factors may single out rows, which no product mixes.
                yield value, Need.RATIOS
        if node.operator in ("Div", "Reciprocal") and not self._is_spread(inputs[-1]):
            yield inputs[-1], Need.RANGE
        elif node.operator == "LpNormalization" and node.attributes.get("p") == 1:
            yield inputs[0], Need.RANGE
        elif node.operator == "Pow" and not self._is_spread(inputs[0]):
            if (exponent := self._constant(inputs[-1])) is not None and (exponent < 0).any():
                yield inputs[0], Need.RANGE
        elif node.operator in kinds.CHANNEL_NORMALIZATIONS and epsilon < MAX_GAIN**-2:
            yield inputs[0], Need.RANGE

    def _is_spread(self, value: str) -> bool:
        """Whether it is a variance or a norm. Those are common, and the device checks them."""
        return not _SPREADS.isdisjoint(self._statistics.get(value, ()))

    def _huge_factors(self, node: Node) -> list[tuple[str, Array]]:
        return [(x, factor) for x, factor in self._factors(node) if (abs(factor) > MAX_GAIN).any()]

    def _factors(self, node: Node) -> list[tuple[str, Array]]:
        """The inputs that a node multiplies by a constant, each with that."""
        if node.operator == "Mul":
            pairs = zip(node.inputs, map(self._constant, reversed(node.inputs)), strict=True)
            return [(value, factor) for value, factor in pairs if factor is not None]
        if node.operator not in ("Div", "BatchNormalization"):
            return []
        if (divisor := self._constant(node.inputs[-1])) is None:
            return []
        with np.errstate(all="ignore"):
            if node.operator == "Div":
                return [(node.inputs[0], 1 / divisor)]
            deviation = np.sqrt(divisor + node.attributes.get("epsilon", _EPSILON))
            scale = self._constant(node.inputs[1])
            is_known = scale is not None and scale.shape == deviation.shape
            return [(node.inputs[0], (scale if is_known else 1) / deviation)]

    def _tiny_channels_that_count(self) -> set[str]:
        """The values between weights with a tiny channel and a use at an unknown scale.

        That is an output, a factor that is not a plain constant, or an input that the channel
        weighs. Other tiny channels are dead ones, which trained networks have many of.
        """
        used = list(self.model.body.outputs)
        for node in self.flow.nodes:
            if node.operator in _SCALES and any(map(self._is_unknown_factor, node.inputs)):
                used += node.inputs
            elif node.operator in kinds.WEIGHTS and self._weighs_a_channel_of_an_input(node):
                used += node.outputs
        is_last = self.absorbs(Need.RANGE)
        exposed = self.flow.upstream(used, is_last)
        tiny = {x for x in exposed if x in self.flow.producer and self._is_partly_tiny(x)}
        return exposed & (tiny | self.flow.downstream(tiny, is_last))

    def _tiny_after_huge(self) -> set[str]:
        """The results of tiny weights that may meet what a huge factor has magnified."""
        huge = [node.outputs[0] for node in self.flow.nodes if self._huge_factors(node)]
        reached = self.flow.downstream(huge, self.absorbs(Need.RANGE))
        return {x for x in reached if x in self.flow.producer and self._is_partly_tiny(x)}

    def _is_unknown_factor(self, value: str) -> bool:
        return value in self._given and self.roots.get(value) not in self.model.initializers

    def _weighs_a_channel_of_an_input(self, node: Node) -> bool:
        """Whether a product may do so with tiny weights. Dead filters of a Conv do not count."""
        if not any(map(self._is_unknown_factor, node.inputs[:2])):
            return False
        weights = self._constant(node.inputs[1]) if node.operator == "Conv" else None
        return weights is None or has_tiny_channel(np.abs(weights).max(0, initial=0))

    def _has_huge_weights(self, node: Node) -> bool:
        weights = map(self._constant, kinds.inputs_at(node, kinds.WEIGHTS))
        return any(x is not None and has_huge_value(x) for x in weights)

    def _is_partly_tiny(self, value: str) -> bool:
        node = self.flow.producer[value]
        factors = node.inputs if node.operator == "Mul" else kinds.inputs_at(node, kinds.WEIGHTS)
        return any(x is not None and has_tiny_channel(x) for x in map(self._constant, factors))

    def _constant(self, value: str) -> Array | None:
        """The float32 constant that a value rearranges. One in half has nothing left to lose."""
        constant = self.model.initializers.get(self.roots.get(value, ""))
        return np.asarray(constant.data) if constant and constant.data.dtype == FLOAT32 else None


def _is_deviation(operators: set[str]) -> bool:
    return "ReduceMean" in operators and not operators.isdisjoint(("Sqrt", "Pow"))
