// The product's teams as subgroups with cooperative matrices.
//
// Each thread loads its own elements of the fragments straight from memory, as whole vectors, so
// teams never wait for each other. It holds FRAGMENTS.z slices, and asks for the one a step later
// as soon as it has multiplied one.

const int SLICE_FRAGMENTS = {{ engine.slice_fragments }};
const int FRAGMENT_DEPTH = FRAGMENT.z / SLICE_FRAGMENTS;
#define HALF {{ matrix_type }}
#define FRAGMENT_A coopmat<HALF, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT_DEPTH, gl_MatrixUseA>
#define FRAGMENT_B coopmat<HALF, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT.y, gl_MatrixUseB>
#define FRAGMENT_SUM coopmat<float, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT.y, gl_MatrixUseAccumulator>

FRAGMENT_SUM sums[FRAGMENTS.x][FRAGMENTS.y];

{% if engine.parts == 1 %}
HALF element(uvec4 words, int lane) { return unpackFloat2x16(words[lane / 2])[lane % 2]; }

HALF take_part(float value) { return HALF(value); }
{% else %}
HALF element(uvec4 words, int lane) { return uintBitsToBFloat16EXT(unpack16(words[lane / 2])[lane % 2]); }

// Leaves the rounding error in `value`. A conversion may truncate, and adding to the bits would
// carry out of a NaN whose bits are all set.
HALF take_part(inout float value) {
    const float ABOUT_HALF_AN_ULP_MORE = 1.00276;
    uint rounded = floatBitsToUint(value * ABOUT_HALF_AN_ULP_MORE);
    value -= uintBitsToFloat(rounded & 0xFFFF0000u);
    return uintBitsToBFloat16EXT(unpack16(rounded).y);
}

// GLSL.std.450's NMax, which unlike `max` is sure to prefer a number to NaN.
spirv_instruction(set = "GLSL.std.450", id = 80) float number_max(float a, float b);
{% endif %}

{% for name, operand in operands.items() %}
{% set share = engine.shares[loop.index0] %}
{% set axis = "xy"[loop.index0] %}
{% set vectors = share.vectors | length %}
{% set FRAGMENT = "FRAGMENT_" ~ name | upper %}
Words_load_{{ name }} fetched_{{ name }}[FRAGMENTS.z][FRAGMENTS.{{ axis }}][{{ vectors }}][{{ operand.parts }}];

// The row and the vector of a slice that are this thread's v-th of its team's i-th fragment.
ivec2 slot_{{ name }}(ivec2 corner, ivec3 team, int i, int v) {
    const ivec2 VECTORS[] = { {{ share.vectors | map("string") | map("replace", "(", "ivec2(") | join(", ") }} };
    ivec2 slot = VECTORS[v];
{% for step in share.thread_bits %}
    slot += ivec2{{ step }} * int((gl_SubgroupInvocationID >> {{ loop.index0 }}) & 1u);
{% endfor %}
    slot.x += corner.{{ axis }} + (i * TEAMS.{{ axis }} + team.{{ axis }}) * FRAGMENT.{{ axis }};
    // Rows past the end repeat the last one, and their results are never stored.
    return ivec2(min(slot.x, {{ "ROWS" if name == "a" else "COLUMNS" }} - 1), slot.y);
}

void fetch_{{ name }}(int item, ivec2 corner, ivec3 team, int slice, int held) {
    [[unroll]] for (int i = 0; i < FRAGMENTS.{{ axis }}; i++) {
        [[unroll]] for (int v = 0; v < {{ vectors }}; v++) {
            ivec2 slot = slot_{{ name }}(corner, team, i, v);
            [[unroll]] for (int part = 0; part < {{ operand.parts }}; part++) {
                fetched_{{ name }}[held][i][v][part] = prefetch_load_{{ name }}(item, slot.x, slice, slot.y, part);
            }
        }
    }
}

void fill_{{ name }}(int item, ivec2 corner, ivec3 team, int slice, int held, int i,
            out {{ FRAGMENT }} fragments[SLICE_FRAGMENTS][PARTS]) {
    HALF halves[{{ vectors }}][PARTS][LANES];
    [[unroll]] for (int v = 0; v < {{ vectors }}; v++) {
        ivec2 slot = slot_{{ name }}(corner, team, i, v);
{% if operand.moves_halves %}
        [[unroll]] for (int part = 0; part < PARTS; part++) {
            uvec4 words = load_{{ name }}(item, slot.x, slice, slot.y, part, fetched_{{ name }}[held][i][v][part]);
            [[unroll]] for (int lane = 0; lane < LANES; lane++) halves[v][part][lane] = element(words, lane);
        }
{% else %}
        float values[LANES] = load_{{ name }}(item, slot.x, slice, slot.y, 0, fetched_{{ name }}[held][i][v][0]);
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
{% if operand.may_overflow %}
            check_half(values[lane], true);
{% endif %}
            [[unroll]] for (int part = 0; part < PARTS; part++) halves[v][part][lane] = take_part(values[lane]);
        }
{% endif %}
    }
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        int first_lane = f * (LANES / SLICE_FRAGMENTS);
        [[unroll]] for (int part = 0; part < PARTS; part++) {
{% for vector, lane in share.elements %}
            fragments[f][part][{{ loop.index0 }}] = halves[{{ vector }}][part][first_lane + {{ lane }}];
{% endfor %}
        }
    }
}

{% endfor %}
void multiply_slice(int item, ivec2 corner, ivec3 team, int slice, int held) {
    FRAGMENT_B b[FRAGMENTS.y][SLICE_FRAGMENTS][PARTS];
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) fill_b(item, corner, team, slice, held, j, b[j]);
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        FRAGMENT_A a[SLICE_FRAGMENTS][PARTS];
        fill_a(item, corner, team, slice, held, i, a);
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
{% if engine.parts == 1 %}
            [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
                sums[i][j] = coopMatMulAdd(a[f][0], b[j][f][0], sums[i][j]);
            }
{% else %}
            // The product of the two low parts is too small to matter.
            FRAGMENT_SUM sum = FRAGMENT_SUM(0.0);
            [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
                sum = coopMatMulAdd(a[f][1], b[j][f][0], sum);
                sum = coopMatMulAdd(a[f][0], b[j][f][1], sum);
            }
            // The low part of an infinity is NaN, and the high parts alone then have the answer.
            [[unroll]] for (int e = 0; e < sum.length(); e++) sum[e] = number_max(sum[e], -3e38);
            [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) sum = coopMatMulAdd(a[f][0], b[j][f][0], sum);
            // Matrix units truncate as they add, which would bias a long sum towards zero.
            sums[i][j] = sums[i][j] + sum;
{% endif %}
        }
    }
}

int slice_of(ivec3 team, int step, int held) { return (step * TEAMS.z + team.z) * FRAGMENTS.z + held; }

void fetch_slice(int item, ivec2 corner, ivec3 team, int step, int held) {
    fetch_a(item, corner, team, slice_of(team, step, held), held);
    fetch_b(item, corner, team, slice_of(team, step, held), held);
}

void multiply_steps(int item, ivec2 corner, ivec3 team, int first, int end) {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = FRAGMENT_SUM(0.0);
    }
    [[unroll]] for (int held = 0; held < FRAGMENTS.z; held++) fetch_slice(item, corner, team, first, held);
{% if refetches %}
    [[dont_unroll]] for (int step = first; step < end - 1; step++) {
        [[unroll]] for (int held = 0; held < FRAGMENTS.z; held++) {
            multiply_slice(item, corner, team, slice_of(team, step, held), held);
            // Without the barriers, drivers move all loads to the top and run out of registers.
            subgroupBarrier();
            fetch_slice(item, corner, team, step + 1, held);
            subgroupBarrier();
        }
    }
{% endif %}
    [[unroll]] for (int held = 0; held < FRAGMENTS.z; held++) {
        multiply_slice(item, corner, team, slice_of(team, end - 1, held), held);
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
