"""Turns a NumPy index into the spans of memory that it selects."""

import math
from typing import Any

import numpy as np

from ..plan import Array

Shape = tuple[int, ...]


def selected_spans(shape: Shape, room: Shape, index: tuple[Any, ...]) -> tuple[Shape, Array, int]:
    """The shape of the result, where each of its spans starts, and their length, in elements.

    The array is the first corner, of `shape`, of a C-order one of `room`.
    """
    np.broadcast_to(np.empty((), "V0"), shape)[index]  # for NumPy's own errors
    index, indexed = _explicit(index, len(shape))
    # Trailing axes that are taken whole and have no gaps make up one span.
    with_gaps = [axis for axis in range(len(shape)) if shape[axis] != room[axis]]
    outer = max(indexed, max(with_gaps, default=0))
    starts = np.zeros((), np.int64)
    for axis in range(outer):
        starts = np.add.outer(starts, np.arange(shape[axis]) * math.prod(room[axis + 1 :]))
    starts, length = np.asarray(starts[index]), math.prod(shape[outer:])
    return (*starts.shape, *shape[outer:]), *_joined(starts.ravel(), length)


def prefix_shape(shape: Shape, index: tuple[Any, ...]) -> Shape | None:
    """If an index only shortens axes at their ends, the shape that it leaves."""
    if not all(item is Ellipsis or isinstance(item, slice) for item in index):
        return None
    result: Shape = np.broadcast_to(np.empty((), "V0"), shape)[index].shape
    slices = (item for item in _explicit(index, len(shape))[0] if item is not Ellipsis)
    kept = (range(length)[item] for item, length in zip(slices, shape, strict=False))
    return result if all((x.start, x.step) == (0, 1) for x in kept) else None


def _explicit(index: tuple[Any, ...], rank: int) -> tuple[tuple[Any, ...], int]:
    """The index without an ellipsis or trailing colons, and how many axes it then consumes."""
    items = list(index)
    for place in [i for i, item in enumerate(items) if item is Ellipsis]:
        # An ellipsis of no axes still keeps the arrays on its two sides apart.
        if count := rank - sum(map(_axes, index)):
            items[place : place + 1] = [slice(None)] * count
    while items and (items[-1] is Ellipsis or _is_colon(items[-1])):
        items.pop()
    return tuple(items), sum(map(_axes, items))


def _is_colon(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


def _axes(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return 1 if isinstance(item, slice) or np.asarray(item).dtype != bool else np.ndim(item)


def _joined(starts: Array, length: int) -> tuple[Array, int]:
    """Fewer and longer spans, where equally many in a row follow one another."""
    (breaks,) = np.nonzero(np.diff(starts) != length)
    run = int(np.gcd.reduce(np.append(breaks + 1, len(starts)))) or 1
    return starts[::run], length * run
