"""Finds out which thread of a subgroup holds which element of a cooperative matrix.

Vulkan leaves that to the driver. Knowing it lets a shader fill fragments with wide loads of its
own, and not through shared memory.
"""

import numpy as np

from ..capabilities import FragmentLayout
from ..plan import Array


def read_layouts(result: bytes, side: int, threads: int) -> tuple[FragmentLayout, ...]:
    """From the result of `layout_probe`. Empty if they follow no pattern that we can use."""
    area = side * side
    held = np.frombuffer(result[-3 * threads * area * 4 :], np.float32).reshape(3, threads, area)
    a, b, sums = (_layout(matrix[:, matrix[0] >= 0].astype(int), side) for matrix in held)
    return tuple(filter(None, (a, b, sums))) if a and b else ()


def _layout(held: Array, side: int) -> FragmentLayout | None:
    """`held` has the numbers of each thread's elements."""
    if set(held.ravel().tolist()) != set(range(side * side)):
        return None
    bits = np.arange(len(held).bit_length() - 1)
    steps = held[1 << bits, 0]
    firsts = (np.arange(len(held))[:, None] >> bits & 1) @ steps
    is_regular = (
        np.array_equal(held, firsts[:, None] + held[0])
        and not (firsts[:, None] & held[0]).any()
        and not (steps & (steps - 1)).any()
    )
    if not is_regular:
        return None
    return FragmentLayout(*(tuple(divmod(int(n), side) for n in part) for part in (steps, held[0])))
