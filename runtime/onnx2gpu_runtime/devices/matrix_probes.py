"""Probes of cooperative matrices: a known product, and where the elements of a fragment lie."""

import numpy as np

from ..capabilities import MatrixUnit
from ..plan import Array, Shader
from .fragments import read_layouts
from .probes import Probe

_PRODUCT_SOURCE = """#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension {extension} : require
layout(local_size_x = {threads}) in;

const uint M = {unit.rows}, N = {unit.columns}, K = {unit.depth};
const uint K_VECTORS = {vectors};
const int ROWS = gl_CooperativeMatrixLayoutRowMajor;
layout(binding = 0) buffer Matrices {{
    uvec4 left[M * K_VECTORS];
    uvec4 right[N * K_VECTORS];
    {total} total[M * N];
}};

void main() {{
    coopmat<{operand}_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
    coopmat<{operand}_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
    coopmat<{total}, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> c;
    coopMatLoad(a, left, 0, K_VECTORS, ROWS);
    coopMatLoad(b, right, 0, K_VECTORS, gl_CooperativeMatrixLayoutColumnMajor);
    coopMatLoad(c, total, 0, N, ROWS);
    c = coopMatMulAdd(a, b, c);
    coopMatStore(c, total, 0, N, ROWS);
}}
"""
_LAYOUT_SOURCE = """#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_16bit_storage : require
#extension {extension} : require
layout(local_size_x = {threads}) in;

const uint SIDE = {unit.rows};
const uint AREA = SIDE * SIDE;
layout(binding = 0) buffer Probe {{
    {operand}_t numbers[AREA];
    float wide_numbers[AREA];
    float held[3][{threads}][AREA];
}};

void main() {{
    coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA> a;
    coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB> b;
    coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator> c;
    coopMatLoad(c, wide_numbers, 0, SIDE, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(a, numbers, 0, SIDE, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, numbers, 0, SIDE, gl_CooperativeMatrixLayoutColumnMajor);
    for (int i = 0; i < a.length(); i++) held[0][gl_SubgroupInvocationID][i] = float(a[i]);
    for (int i = 0; i < b.length(); i++) held[1][gl_SubgroupInvocationID][i] = float(b[i]);
    for (int i = 0; i < c.length(); i++) held[2][gl_SubgroupInvocationID][i] = c[i];
}}
"""
_EXTENSIONS = {
    "float16": "GL_EXT_shader_explicit_arithmetic_types_float16",
    "bfloat16": "GL_EXT_bfloat16",
    "int8": "GL_EXT_shader_explicit_arithmetic_types_int8",
}
_VECTOR_BYTES = 16


def product_probe(unit: MatrixUnit, threads: int, operand: str) -> Probe:
    # Integers below 256 are exact in both types, and these sums would fit in neither.
    rows, columns = unit.rows, unit.columns
    both = (np.arange((rows + columns) * unit.depth) * 37 % 251).reshape(-1, unit.depth)
    start = (np.arange(rows * columns) * 41 % 251).reshape(rows, columns)
    operands, total = _narrowed(both, operand), both[:rows] @ both[rows:].T + start
    before, after = (operands + x.astype("f4").tobytes() for x in (start, total))
    shader = _shader(
        _PRODUCT_SOURCE, unit, threads, operand, total="float", vectors=unit.depth // 8
    )
    return Probe(shader, before, after.__eq__)


def integer_probe(unit: MatrixUnit, threads: int) -> Probe:
    """Bytes of both signs, and sums with more digits than a float32 has."""
    rows, columns = unit.rows, unit.columns
    both = (np.arange((rows + columns) * unit.depth) * 37 % 256 - 128).reshape(-1, unit.depth)
    start = (np.arange(rows * columns) * 41).reshape(rows, columns) + (1 << 30)
    padded = np.pad(both, [(0, 0), (0, -unit.depth % _VECTOR_BYTES)]).astype("i1")
    total = both[:rows] @ both[rows:].T + start
    before, after = (padded.tobytes() + x.astype("i4").tobytes() for x in (start, total))
    vectors = padded.shape[1] // _VECTOR_BYTES
    shader = _shader(_PRODUCT_SOURCE, unit, threads, "int8", total="int", vectors=vectors)
    return Probe(shader, before, after.__eq__)


def layout_probe(unit: MatrixUnit, threads: int, operand: str) -> Probe:
    """Numbers the elements of square A, B and sums, and has each thread write down its own."""
    side = unit.rows
    numbers = np.arange(side * side, dtype=np.float32)
    blank = np.full((3, threads, side * side), -1, np.float32)
    return Probe(
        _shader(_LAYOUT_SOURCE, unit, threads, operand),
        _narrowed(numbers, operand) + numbers.tobytes() + blank.tobytes(),
        lambda held: bool(read_layouts(held, side, threads)),
    )


def _shader(template: str, unit: MatrixUnit, threads: int, operand: str, **names: object) -> Shader:
    names |= {"operand": operand, "extension": _EXTENSIONS[operand]}
    return Shader(template.format(unit=unit, threads=threads, **names), 1, threads)


def _narrowed(integers: Array, operand: str) -> bytes:
    bfloat16: Array = (integers.astype("f4").view("u4") >> 16).astype("u2")
    return (integers.astype("f2") if operand == "float16" else bfloat16).tobytes()
