"""What passes between a model's segments, and what control operators need to work with it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol, TypeAlias

from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.model import Body
from onnx2gpu_runtime.memory.arrays import DeviceArray
from onnx2gpu_runtime.plan import Array

Data: TypeAlias = Array | DeviceArray
Value: TypeAlias = "Data | Tensor | list[Value] | SharedList | None"
"""A `Tensor` is a constant, which each segment folds in as it likes. None is an empty optional."""


class SharedList:
    """The start of a list that longer sequences go on with, so that appending copies nothing."""

    def __init__(self, items: list[Value]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Value]:
        return islice(self._items, self._length)

    def __getitem__(self, position: int) -> Value:
        return self._items[range(self._length)[position]]

    def appended(self, item: Value) -> "SharedList":
        items = self._items if len(self._items) == self._length else list(self)
        items.append(item)
        return SharedList(items)


class Runner(Protocol):
    """The first argument of a control operator."""

    def function(self, body: Body) -> Callable[[Sequence[Value]], list[Value]]:
        """Make a body of the current node callable. It may use the values around the node."""

    def compute(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        """Run one operator of the newest opset. Its attributes must be hashable."""

    def array(self, value: Value) -> Array:
        """A tensor's data on the host. It may be shared, so it must not be written to."""

    def data(self, value: Value) -> Data:
        """A tensor where it is cheapest to use many times: on the device, unless it is tiny."""

    def join(self, parts: Sequence[Data], shape: tuple[int, ...]) -> Data:
        """Lay tensors of one type end to end."""
