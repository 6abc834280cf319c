"""Einsum, as a chain of matrix products."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.movement import reindex, reshape, squeeze, transpose
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import Size, hint, product, same
from onnx2gpu.graph.tensor import Tensor, broadcast_shape
from onnx2gpu.importer.registry import operator
from onnx2gpu.limits import check_limit
from onnx2gpu_runtime.errors import ModelError

MAX_OPERANDS = 256
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


@dataclass(frozen=True)
class Term:
    """A tensor with a different label for each axis."""

    tensor: Tensor
    labels: list[str]

    def ordered(self, labels: list[str]) -> Tensor:
        return transpose(self.tensor, map(self.labels.index, labels))

    def summed(self, kept: set[str]) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = squeeze(reduce("add", self.tensor, axes), *axes)
        return Term(total, [label for label in self.labels if label in kept])


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    check_limit(len(operands), MAX_OPERANDS, "the number of operands")
    terms, result_term = _split(equation, len(operands))
    inputs, output = _labelled(terms, result_term, [x.rank for x in operands])
    sizes: dict[str, Size] = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (length,))

    first, *rest = (_term(x, labels, sizes) for x, labels in zip(operands, inputs, strict=True))
    while rest:
        # The partner that shares the most keeps the intermediate results small.
        shared = [_extent(set(first.labels) & set(term.labels), sizes) for term in rest]
        second = rest.pop(shared.index(max(shared)))
        first = _multiply(first, second, set(output).union(*(t.labels for t in rest)), sizes)
    first = first.summed(set(output))
    result = first.ordered([label for label in output if label in first.labels])
    return reshape(result, [sizes[label] for label in output])


def _split(equation: str, operand_count: int) -> tuple[list[str], str | None]:
    """The terms of the operands, and that of the result unless it is left implicit."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, [*terms, right])):
        raise ModelError(f"the equation {equation!r} is malformed")
    if len(terms) != operand_count:
        raise ModelError(f"the equation {equation!r} does not have {operand_count} operands")
    letters = right.replace("...", "")
    if len(set(letters)) < len(letters) or not set(letters) <= set(left):
        raise ModelError(f"the output of {equation!r} repeats a label or has a new one")
    return terms, right if arrow else None


def _labelled(
    terms: list[str], result: str | None, ranks: list[int]
) -> tuple[list[list[str]], list[str]]:
    """Label every axis. Those under an ellipsis are numbered from the right."""

    def labels(term: str, rank: int | None, ellipsis_rank: int = 0) -> list[str]:
        head, ellipsis, tail = term.partition("...")
        count = ellipsis_rank if rank is None else rank - len(head) - len(tail)
        if rank is not None and (count < 0 or (count and not ellipsis)):
            raise ModelError(f"the term {term!r} does not fit an operand of rank {rank}")
        return [*head, *map(str, range(count if ellipsis else 0, 0, -1)), *tail]

    inputs = [labels(term, rank) for term, rank in zip(terms, ranks, strict=True)]
    counts = Counter(label for term in inputs for label in term)
    if result is None:
        result = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    return inputs, labels(result, None, sum(label.isdigit() for label in counts))


def _term(x: Tensor, labels: list[str], sizes: dict[str, Size]) -> Term:
    """Drop the axes that are broadcast, and take the diagonal where a label repeats."""
    spread = [
        axis
        for axis, length in enumerate(x.shape)
        if same(length, 1) or hint(length) != hint(sizes[labels[axis]])
    ]
    labels = [label for axis, label in enumerate(labels) if axis not in spread]
    x = squeeze(x, *spread)
    distinct = list(dict.fromkeys(labels))
    if distinct != labels:
        shape = [sizes[label] for label in distinct]
        x = reindex(x, shape, lambda p: tuple(p[distinct.index(label)] for label in labels))
    return Term(x, distinct)


def _extent(labels: Iterable[str], sizes: dict[str, Size]) -> int:
    return math.prod(hint(sizes[label]) for label in labels)


def _multiply(a: Term, b: Term, kept: set[str], sizes: dict[str, Size]) -> Term:
    """Multiply two terms, and sum over every label that is not kept."""
    a, b = a.summed(kept.union(b.labels)), b.summed(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: Term, first: list[str], second: list[str]) -> Tensor:
        groups = [*([label] for label in batch), first, second]
        shape = [product(sizes[label] for label in group) for group in groups]
        return reshape(term.ordered(batch + first + second), shape)

    left, right = matrices(a, rows, depth), matrices(b, depth, columns)
    result = matmul(left, right) if depth else left * right
    labels = batch + rows + columns
    return Term(reshape(result, [sizes[label] for label in labels]), labels)
