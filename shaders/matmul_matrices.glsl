// The product's teams as subgroups with cooperative matrices.

#define FRAGMENT_A coopmat<{{ matrix_type }}, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT.z, gl_MatrixUseA>
#define FRAGMENT_B coopmat<{{ matrix_type }}, gl_ScopeSubgroup, FRAGMENT.z, FRAGMENT.y, gl_MatrixUseB>
#define FRAGMENT_SUM coopmat<float, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT.y, gl_MatrixUseAccumulator>

FRAGMENT_SUM sums[FRAGMENTS.x][FRAGMENTS.y];

int column_of(int staged_row) { return staged_row; }

{% if engine.parts == 1 %}
void stage_vector(int index, uvec4 halves) { staged[index] = halves; }

void stage_vector(int index, float values[LANES]) {
    uvec4 halves;
    [[unroll]] for (int i = 0; i < 4; i++) halves[i] = packHalf2x16(vec2(values[2 * i], values[2 * i + 1]));
    staged[index] = halves;
}
{% else %}
// Rounds two floats to bfloat16, and leaves what is lost in `pair`.
uint take_bfloat16(inout vec2 pair) {
    const uint HALF_ULP = 0x8000u;
    uvec2 rounded = (floatBitsToUint(pair) + HALF_ULP) & 0xFFFF0000u;
    pair -= uintBitsToFloat(rounded);
    return (rounded.x >> 16) | rounded.y;
}

void stage_vector(int index, float values[LANES]) {
    uvec4 high, low;
    [[unroll]] for (int i = 0; i < 4; i++) {
        vec2 pair = vec2(values[2 * i], values[2 * i + 1]);
        high[i] = take_bfloat16(pair);
        low[i] = take_bfloat16(pair);
    }
    staged[index] = high;
    staged[index + SLICE_VECTORS] = low;
}
{% endif %}

void clear_sums() {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = FRAGMENT_SUM(0.0);
    }
}

void multiply(ivec3 team, int a_start, int b_start) {
    [[unroll]] for (int k = 0; k < FRAGMENTS.z; k++) {
        int vector = (k * TEAMS.z + team.z) * (FRAGMENT.z / LANES);
        FRAGMENT_A a[FRAGMENTS.x][PARTS];
        [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
            int start = a_start + (i * TEAMS.x + team.x) * FRAGMENT.x * OPERAND_STRIDE + vector;
            [[unroll]] for (int part = 0; part < PARTS; part++) {
                coopMatLoad(a[i][part], staged, start + part * SLICE_VECTORS, OPERAND_STRIDE,
                            gl_CooperativeMatrixLayoutRowMajor);
            }
        }
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            int start = b_start + (j * TEAMS.y + team.y) * FRAGMENT.y * OPERAND_STRIDE + vector;
            FRAGMENT_B b[PARTS];
            [[unroll]] for (int part = 0; part < PARTS; part++) {
                coopMatLoad(b[part], staged, start + part * SLICE_VECTORS, OPERAND_STRIDE,
                            gl_CooperativeMatrixLayoutColumnMajor);
            }
            [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
{% if engine.parts > 1 %}
                // The product of the two low parts is too small to matter.
                sums[i][j] = coopMatMulAdd(a[i][1], b[0], sums[i][j]);
                sums[i][j] = coopMatMulAdd(a[i][0], b[1], sums[i][j]);
{% endif %}
                sums[i][j] = coopMatMulAdd(a[i][0], b[0], sums[i][j]);
            }
        }
    }
}

void stage_sums(ivec3 team, int pass) {
    const int PER_PASS = FRAGMENTS.x / PASSES;
    [[unroll]] for (int i = 0; i < PER_PASS; i++) {
        int row = team.z * BAND_ROWS + (i * TEAMS.x + team.x) * FRAGMENT.x;
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            int start = row * RESULT_STRIDE + (j * TEAMS.y + team.y) * (FRAGMENT.y / 4);
            coopMatStore(sums[pass * PER_PASS + i][j], staged, start, RESULT_STRIDE,
                         gl_CooperativeMatrixLayoutRowMajor);
        }
    }
}
