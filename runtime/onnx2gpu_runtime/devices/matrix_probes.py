"""Probes of cooperative matrices: a known product, and where the elements of a fragment lie."""

import numpy as np

from ..capabilities import MatrixUnit
from ..plan import Array, Shader
from .fragments import held_shape, read_layouts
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
#extension {extension} : require
layout(local_size_x = {threads}) in;

const uint SIDE = {unit.rows}, K = {unit.depth};
const uint K_VECTORS = {vectors};
const int ROWS = gl_CooperativeMatrixLayoutRowMajor;
layout(binding = 0) buffer Probe {{
    uvec4 coordinates[2 * SIDE * K_VECTORS];
    {total} wide_coordinates[2 * SIDE * SIDE];
    int held[3][{threads}][SIDE * max(SIDE, K)][2];
}};

void main() {{
    for (uint axis = 0; axis < 2; axis++) {{
        coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, K, gl_MatrixUseA> a;
        coopmat<{operand}_t, gl_ScopeSubgroup, K, SIDE, gl_MatrixUseB> b;
        coopmat<{total}, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator> c;
        uint start = axis * SIDE * K_VECTORS, thread = gl_SubgroupInvocationID;
        coopMatLoad(a, coordinates, start, K_VECTORS, ROWS);
        coopMatLoad(b, coordinates, start, K_VECTORS, gl_CooperativeMatrixLayoutColumnMajor);
        coopMatLoad(c, wide_coordinates, axis * SIDE * SIDE, SIDE, ROWS);
        for (int i = 0; i < a.length(); i++) held[0][thread][i][axis] = int(float(a[i]));
        for (int i = 0; i < b.length(); i++) held[1][thread][i][axis] = int(float(b[i]));
        for (int i = 0; i < c.length(); i++) held[2][thread][i][axis] = int(c[i]);
    }}
}}
"""
_EXTENSIONS = {
    "float16": "GL_EXT_shader_explicit_arithmetic_types_float16",
    "bfloat16": "GL_EXT_bfloat16",
    "int8": "GL_EXT_shader_explicit_arithmetic_types_int8",
}
_VECTOR_BYTES = 16


def product_probe(unit: MatrixUnit, threads: int, operand: str) -> Probe:
    rows, columns = unit.rows, unit.columns
    both = (np.arange((rows + columns) * unit.depth) * 37 % 251).reshape(-1, unit.depth)
    # Integers below 256 are exact in both float types, and these sums would fit in neither.
    start = (np.arange(rows * columns) * 41 % 251).reshape(rows, columns)
    if operand == "int8":  # Bytes of both signs, and sums with more digits than a float32 has.
        both, start = both - 128, start + (1 << 30)
    total = both[:rows] @ both[rows:].T + start
    before, after = (_operands(both, operand) + _sums(x, operand) for x in (start, total))
    return Probe(_shader(_PRODUCT_SOURCE, unit, threads, operand), before, after.__eq__)


def layout_probe(unit: MatrixUnit, threads: int, operand: str) -> Probe:
    """Fills A, B and square sums with their elements' coordinates, which threads write down."""
    operands, sums = (np.indices((unit.rows, n)) for n in (unit.depth, unit.columns))
    blank = np.full(held_shape(unit, threads), -1, np.int32)
    return Probe(
        _shader(_LAYOUT_SOURCE, unit, threads, operand),
        _operands(np.concatenate(operands), operand) + _sums(sums, operand) + blank.tobytes(),
        lambda held: bool(read_layouts(held, unit, threads)),
    )


def _shader(template: str, unit: MatrixUnit, threads: int, operand: str) -> Shader:
    source = template.format(
        unit=unit,
        threads=threads,
        operand=operand,
        extension=_EXTENSIONS[operand],
        total="int" if operand == "int8" else "float",
        vectors=len(_operands(np.zeros((1, unit.depth)), operand)) // _VECTOR_BYTES,
    )
    return Shader(source, 1, threads)


def _operands(rows: Array, operand: str) -> bytes:
    """Each row starts at a whole vector."""
    if operand == "bfloat16":
        narrow = (rows.astype("f4").view("u4") >> 16).astype("u2")
    else:
        narrow = rows.astype(operand)
    missing = -rows.shape[1] % (_VECTOR_BYTES // narrow.itemsize)
    return np.pad(narrow, [(0, 0), (0, missing)]).tobytes()


def _sums(values: Array, operand: str) -> bytes:
    return values.astype("i4" if operand == "int8" else "f4").tobytes()
