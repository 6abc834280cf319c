// The product's warps as single threads, whose fragments are four neighbouring results.
//
// In each step the workgroup moves a slice of both operands from registers to shared memory,
// asks for the next, and multiplies. With two buffers a step needs one barrier and not two.

const int BUFFERS = {{ tile.buffers }};
const int SLICE_VECTORS = TILE.z / LANES;
const int OPERAND_STRIDE = {{ tile.operand_stride }};

T sums[FRAGMENTS.x][FRAGMENTS.y][4];

// B is staged with the four columns of a fragment far apart, so that neighbouring threads
// read neighbouring rows, which lie in different banks.
const int QUADS = TILE.y / 4;
int column_of(int staged_row) {
    return remainder(staged_row, QUADS) * 4 + quotient(staged_row, QUADS);
}

uvec4 as_words(T values[4]) {
    uvec4 words;
    [[unroll]] for (int i = 0; i < 4; i++) words[i] = to_bits_{{ type }}32(values[i]);
    return words;
}

// A step is one slice.
ivec2 phase_and_vector(int vector) { return ivec2(0, vector); }

{% for name, operand in operands.items() %}
{% set extent = tile.rows if name == "a" else tile.columns %}
const int SLOTS_{{ name }} = {{ extent }} * SLICE_VECTORS;
const int LOADS_{{ name }} = (SLOTS_{{ name }} + THREADS - 1) / THREADS;

// The row and the vector of the slice that a thread moves. Spare threads repeat the last one.
ivec2 slot_{{ name }}(int i) {
    int slot = min(i * THREADS + THREAD, SLOTS_{{ name }} - 1);
{% if operand.scattered %}
    // Elements along K lie apart, so neighbouring threads take neighbouring rows.
    return ivec2(remainder(slot, {{ extent }}), quotient(slot, {{ extent }}));
{% else %}
    return ivec2(quotient(slot, SLICE_VECTORS), remainder(slot, SLICE_VECTORS));
{% endif %}
}

// Rows past the end repeat the last one, and their results are never stored.
int row_{{ name }}(ivec2 corner, ivec2 slot) {
{% if name == "a" %}
    return min(corner.x + slot.x, ROWS - 1);
{% else %}
    return min(corner.y + column_of(slot.x), COLUMNS - 1);
{% endif %}
}

{% endfor %}
void add_products(inout T sum, uvec4 a, uvec4 b) {
    [[unroll]] for (int k = 0; k < 4; k++) {
        sum += from_bits_{{ type }}32(a[k]) * from_bits_{{ type }}32(b[k]);
    }
}

void multiply(ivec3 warp, int a_start, int b_start) {
    [[{{ "dont_unroll" if core.hoists_loads else unroll_on_gpu }}]]
    for (int k = 0; k < FRAGMENTS.z; k++) {
        int vector = k * WARPS.z + warp.z;
        uvec4 a[FRAGMENTS.x];
        [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
            a[i] = staged[a_start + (i * WARPS.x + warp.x) * OPERAND_STRIDE + vector];
        }
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            [[unroll]] for (int column = 0; column < 4; column++) {
                int row = column * QUADS + j * WARPS.y + warp.y;
                uvec4 b = staged[b_start + row * OPERAND_STRIDE + vector];
                [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
                    add_products(sums[i][j][column], a[i], b);
                }
            }
        }
    }
}

void clear_sums() {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = T[4](T(0), T(0), T(0), T(0));
    }
}

{% include "mma/staging.glsl" %}

void stage_sums(ivec3 warp, int pass) {
    const int PER_PASS = FRAGMENTS.x / PASSES;
    [[unroll]] for (int i = 0; i < PER_PASS; i++) {
        int row = warp.z * BAND_ROWS + i * WARPS.x + warp.x;
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            int index = row * RESULT_STRIDE + j * WARPS.y + warp.y;
            staged[index] = as_words(sums[pass * PER_PASS + i][j]);
        }
    }
}
