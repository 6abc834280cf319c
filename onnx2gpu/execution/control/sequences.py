"""Sequences. The host keeps the lists, and their tensors stay where they are.

No plan looks inside a sequence, so none depends on how long it is.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnx2gpu.execution.values import Data, Runner, SharedList, Value
from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.movement import normal_axis
from onnx2gpu_runtime.errors import InputError, ModelError
from onnx2gpu_runtime.plan import Array


def empty(runner: Runner, *, dtype: int = 1) -> SharedList:
    return SharedList([])


def construct(runner: Runner, *tensors: Value) -> SharedList:
    return SharedList([runner.data(x) for x in tensors])


def length_of(runner: Runner, sequence: Value) -> Array:
    return np.array(len(_items(sequence)), np.int64)


def item_at(runner: Runner, sequence: Value, position: Value) -> Data:
    items = _items(sequence)
    return runner.data(items[_position(runner, position, items, last=len(items) - 1)])


def insert(runner: Runner, sequence: Value, tensor: Value, position: Value = None) -> SharedList:
    items, item = _items(sequence), runner.data(tensor)
    index = _position(runner, position, items, last=len(items))
    if index == len(items) and isinstance(items, SharedList):
        return items.appended(item)
    result = list(items)
    result.insert(index, item)
    return SharedList(result)


def erase(runner: Runner, sequence: Value, position: Value = None) -> SharedList:
    result = list(_items(sequence))
    del result[_position(runner, position, result, last=len(result) - 1)]
    return SharedList(result)


def split_to_sequence(
    runner: Runner, tensor: Value, split: Value = None, *, axis: int = 0, keepdims: int = 1
) -> SharedList:
    x = runner.data(tensor)
    axis = normal_axis(axis, x.ndim)
    total = x.shape[axis]
    if split is None and not keepdims:
        return SharedList([element(runner, x, index, axis) for index in range(total)])
    lengths = np.array(1) if split is None else runner.array(split)
    if lengths.ndim == 0 and lengths > 0:
        bounds = [*range(0, total, int(lengths)), total]
    elif lengths.ndim == 1 and (lengths >= 0).all() and sum(lengths.tolist()) == total:
        bounds = [0, *accumulate(lengths.tolist())]
    else:
        raise ModelError(f"cannot split an axis of length {total} by {lengths.tolist()}")
    operands = (np.array([[start], [end], [axis]]) for start, end in pairwise(bounds))
    return SharedList([runner.data(runner.compute("Slice", x, *rows)) for rows in operands])


def concat_from_sequence(runner: Runner, sequence: Value, *, axis: int, new_axis: int = 0) -> Data:
    parts = [runner.data(item) for item in _items(sequence)]
    if not parts:
        raise ModelError("the sequence is empty")
    if new_axis:
        return with_axis_moved(runner, stack(runner, parts), 0, axis)
    parts = [with_axis_moved(runner, part, axis, 0) for part in parts]
    _check_alike(parts, first_axis=1)
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return with_axis_moved(runner, runner.join(parts, shape), 0, axis)


def element(runner: Runner, x: Value, index: int, axis: int = 0) -> Data:
    return runner.data(runner.compute("Gather", x, np.array(index, np.int32), axis=axis))


def number(runner: Runner, value: Value) -> int:
    array = runner.array(value)
    if array.size != 1 or is_float(array.dtype):
        raise ModelError(f"expected one integer, not {array.dtype} of {list(array.shape)}")
    return int(array.item())


def stack(runner: Runner, parts: Sequence[Data]) -> Data:
    _check_alike(parts, first_axis=0)
    return runner.join(parts, (len(parts), *parts[0].shape))


def with_axis_moved(runner: Runner, x: Data, source: int, target: int) -> Data:
    order = list(range(x.ndim))
    source, target = normal_axis(source, x.ndim), normal_axis(target, x.ndim)
    order.insert(target, order.pop(source))
    return x if source == target else runner.data(runner.compute("Transpose", x, perm=tuple(order)))


def _check_alike(parts: Sequence[Data], first_axis: int) -> None:
    first = parts[0]
    for part in parts:
        if part.dtype != first.dtype:
            raise ModelError(f"cannot join {first.dtype} and {part.dtype}")
        if part.shape[first_axis:] != first.shape[first_axis:]:
            raise ModelError(f"cannot join {list(first.shape)} and {list(part.shape)}")


def _items(sequence: Value) -> list[Value] | SharedList:
    if not isinstance(sequence, list | SharedList):
        raise ModelError("its input is not a sequence")
    return sequence


def _position(runner: Runner, position: Value, items: list[Value] | SharedList, last: int) -> int:
    """The position counted from the front. If the node leaves it out, that is `last`."""
    index = last if position is None else number(runner, position)
    if not -len(items) <= index <= last:
        raise InputError(f"position {index} is out of range for a sequence of {len(items)} tensors")
    return index + len(items) if index < 0 else index
