"""Finds out which thread of a subgroup holds which element of a cooperative matrix.

Vulkan leaves that to the driver. Knowing it lets a shader fill fragments with wide loads of its
own, and not through shared memory.
"""

import math

import numpy as np

from ..capabilities import FragmentLayout, MatrixUnit
from ..plan import Array


def held_shape(unit: MatrixUnit, threads: int) -> tuple[int, ...]:
    """For A, B and the sums, room for the two coordinates of each element of each thread."""
    return 3, threads, unit.rows * max(unit.rows, unit.depth), 2


def read_layouts(result: bytes, unit: MatrixUnit, threads: int) -> tuple[FragmentLayout, ...]:
    """From the result of `layout_probe`. Empty if they follow no pattern that we can use."""
    shape = held_shape(unit, threads)
    held = np.frombuffer(result, np.int32)[-math.prod(shape) :].reshape(shape)
    a, b, sums = (
        _layout(matrix[:, matrix[0, :, 0] >= 0] @ (width, 1), unit.rows, width)
        for matrix, width in zip(held, (unit.depth, unit.depth, unit.columns), strict=True)
    )
    return tuple(filter(None, (a, b, sums))) if a and b else ()


def _layout(held: Array, rows: int, width: int) -> FragmentLayout | None:
    """`held` has the numbers of each thread's elements, counted row by row."""
    if set(held.ravel().tolist()) != set(range(rows * width)):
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
    return FragmentLayout(*(tuple(divmod(int(n), width) for n in x) for x in (steps, held[0])))
