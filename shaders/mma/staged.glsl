// The product's warps as subgroups that load cooperative matrices from shared memory.
//
// In each step the workgroup moves both operands from registers to shared memory, asks for the
// next, and multiplies. Each vector is loaded and unpacked once, however many warps use it.

const int BUFFERS = {{ tile.buffers }};
const int MATRIX_DEPTH = {{ engine.matrix_depth }};
const int OPERAND_LANES = {{ engine.operand_lanes }}, PARTS = {{ engine.operand_parts }};
const int SLICE_VECTORS = FRAGMENT.z / OPERAND_LANES;
const int STEP_VECTORS = TILE.z / OPERAND_LANES;
const int OPERAND_STRIDE = {{ tile.operand_stride }};
#define OPERAND {{ engine.matrix_type }}
#define FRAGMENT_A coopmat<OPERAND, gl_ScopeSubgroup, FRAGMENT.x, MATRIX_DEPTH, gl_MatrixUseA>
#define FRAGMENT_B coopmat<OPERAND, gl_ScopeSubgroup, MATRIX_DEPTH, FRAGMENT.y, gl_MatrixUseB>
#define FRAGMENT_SUM coopmat<T, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT.y, gl_MatrixUseAccumulator>

{% include "mma/matrix_sums.glsl" %}

// A loader gives eight halves either packed or as numbers.
uvec4 as_words(uvec4 words) { return words; }

uvec4 as_words(float values[LANES]) {
    uvec4 words;
    [[unroll]] for (int i = 0; i < 4; i++) words[i] = pack_halves(values[2 * i], values[2 * i + 1]);
    return words;
}

ivec2 phase_and_vector(int vector) {
    return ivec2(quotient(vector, SLICE_VECTORS), remainder(vector, SLICE_VECTORS));
}

{% for name, operand in operands.items() %}
{% set axis = "x" if name == "a" else "y" %}
const int SLOTS_{{ name }} = TILE.{{ axis }} * STEP_VECTORS;
const int LOADS_{{ name }} = (SLOTS_{{ name }} + THREADS - 1) / THREADS;

// The row and the vector of the step that a thread moves. Spare threads repeat the last row.
ivec2 slot_{{ name }}(int i) {
    int row = i * (THREADS / STEP_VECTORS) + quotient(THREAD, STEP_VECTORS);
    if (SLOTS_{{ name }} % THREADS != 0) row = min(row, TILE.{{ axis }} - 1);
    return ivec2(row, remainder(THREAD, STEP_VECTORS));
}

// Rows past the end repeat the last one, and their results are never stored.
int row_{{ name }}(ivec2 corner, ivec2 slot) {
    int row = corner.{{ axis }} + slot.x;
{% if operand.last_row is not none %}
    row = min(row, {{ size(operand.last_row) }});
{% endif %}
    return row;
}

{% endfor %}
void multiply(ivec3 warp, int a_start, int b_start) {
    const int MATRIX_VECTORS = MATRIX_DEPTH * PARTS / OPERAND_LANES;
    const int VECTORS = STEP_VECTORS * PARTS / WARPS.z;
    a_start += warp.z * VECTORS;
    b_start += warp.z * VECTORS;
    [[{{ engine.inner_loop }}]] for (int vector = 0; vector < VECTORS; vector += MATRIX_VECTORS) {
        FRAGMENT_B b[FRAGMENTS.y];
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            int start = b_start + (j * WARPS.y + warp.y) * FRAGMENT.y * OPERAND_STRIDE + vector;
            coopMatLoad(b[j], staged, start, OPERAND_STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
        }
        [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
            FRAGMENT_A a;
            int start = a_start + (i * WARPS.x + warp.x) * FRAGMENT.x * OPERAND_STRIDE + vector;
            coopMatLoad(a, staged, start, OPERAND_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
            [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
                sums[i][j] = coopMatMulAdd(a, b[j], sums[i][j]);
            }
        }
    }
}

{% include "mma/staging.glsl" %}
