"""Finds out which thread of a subgroup holds which element of a cooperative matrix.

Vulkan leaves that to the driver. Knowing it lets a shader fill fragments with wide loads of its
own, and not through shared memory.
"""

import numpy as np

from ..capabilities import FragmentLayout
from ..plan import Array, Shader

_SOURCE = """#version 460
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_16bit_storage : require
#extension {extension} : require
layout(local_size_x = {threads}) in;

const uint SIDE = {side};
const uint AREA = SIDE * SIDE;
layout(binding = 0) buffer Probe {{
    {operand}_t numbers[AREA];
    float held[2][{threads}][AREA];
}};

void main() {{
    coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA> a;
    coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB> b;
    coopMatLoad(a, numbers, 0, SIDE, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, numbers, 0, SIDE, gl_CooperativeMatrixLayoutColumnMajor);
    for (int i = 0; i < a.length(); i++) held[0][gl_SubgroupInvocationID][i] = float(a[i]);
    for (int i = 0; i < b.length(); i++) held[1][gl_SubgroupInvocationID][i] = float(b[i]);
}}
"""


def narrowed(values: Array, operand: str) -> Array:
    return values.astype("f2") if operand == "float16" else (values.view("u4") >> 16).astype("u2")


def layout_probe(side: int, threads: int, operand: str, extension: str) -> tuple[Shader, bytes]:
    """A shader for one workgroup, and what its one buffer must hold."""
    source = _SOURCE.format(operand=operand, extension=extension, side=side, threads=threads)
    numbers = narrowed(np.arange(side * side, dtype=np.float32), operand)
    blank = np.full((2, threads, side * side), -1, np.float32)
    return Shader(source, 1, threads), numbers.tobytes() + blank.tobytes()


def read_layouts(result: bytes, side: int, threads: int) -> tuple[FragmentLayout, ...] | None:
    """The layouts of the two operands, or None if they follow no pattern that we can use."""
    area = side * side
    held = np.frombuffer(result[-2 * threads * area * 4 :], np.float32).reshape(2, threads, area)
    a, b = (_layout(operand[:, operand[0] >= 0].astype(int), side) for operand in held)
    return (a, b) if a and b else None


def _layout(held: Array, side: int) -> FragmentLayout | None:
    """`held` has the numbers of each thread's elements."""
    if not np.array_equal(np.unique(held), np.arange(side * side)):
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
