"""Lets caches grow in place."""

from collections.abc import Collection, Sequence

from onnx2gpu.graph.caches import Append, Cache
from onnx2gpu.graph.movement import Concat
from onnx2gpu.graph.tensor import Tensor


def append_in_place(outputs: Sequence[Tensor], on_device: Collection[Tensor]) -> list[Tensor]:
    """Replace each output that stays on the device and is a cache with more entries.

    Its readers keep the concatenation, so they need not wait for the entries to be written.
    """
    taken: set[Tensor] = set()

    def appended(x: Tensor) -> Tensor:
        if x not in on_device or not isinstance(x, Concat):
            return x
        cache, entries = x.inputs
        if not isinstance(cache, Cache) or cache.axis != x.axis or cache in taken:
            return x
        taken.add(cache)
        result = Append(cache, entries)
        result.origin = x.origin
        return result

    return list(map(appended, outputs))
