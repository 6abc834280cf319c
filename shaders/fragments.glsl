// Cooperative matrices whose elements each thread loads for itself, straight from memory and as
// whole vectors. A slice is as many fragments along K as that takes.

const int SLICE_FRAGMENTS = {{ engine.slice_fragments }};
const int FRAGMENT_DEPTH = FRAGMENT.z / SLICE_FRAGMENTS;
#define HALF {{ matrix_type }}
#define FRAGMENT_A coopmat<HALF, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT_DEPTH, gl_MatrixUseA>
#define FRAGMENT_B coopmat<HALF, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT.y, gl_MatrixUseB>
#define FRAGMENT_SUM \
    coopmat<float, gl_ScopeSubgroup, FRAGMENT.x, FRAGMENT.y, gl_MatrixUseAccumulator>

{% if engine.limbs == 1 %}
HALF element(uvec4 words, int lane) { return unpackFloat2x16(words[lane / 2])[lane % 2]; }

HALF take_limb(float value) { return HALF(value); }
{% else %}
HALF element(uvec4 words, int lane) {
    return uintBitsToBFloat16EXT(unpack16(words[lane / 2])[lane % 2]);
}

// Leaves the rounding error in `value`. A conversion may truncate, and adding to the bits would
// carry out of a NaN whose bits are all set.
HALF take_limb(inout float value) {
    const float ABOUT_HALF_AN_ULP_MORE = 1.00276;
    const uint BFLOAT16_BITS = 0xFFFF0000u;
    uint rounded = floatBitsToUint(value * ABOUT_HALF_AN_ULP_MORE);
    value -= uintBitsToFloat(rounded & BFLOAT16_BITS);
    return uintBitsToBFloat16EXT(unpack16(rounded).y);
}

// GLSL.std.450's NMax, which unlike `max` is sure to prefer a number to NaN.
spirv_instruction(set = "GLSL.std.450", id = 80) float number_max(float a, float b);
{% endif %}

{% for side in "AB" %}
{% set share = engine.shares[loop.index0] %}
struct Slice{{ side }} { FRAGMENT_{{ side }} fragments[SLICE_FRAGMENTS][LIMBS]; };

// A thread's share of a slice: the row and the vector along K of each of its vectors.
const ivec2 SHARE_{{ side }}[] = {
{% for vector in share.vectors %}
    ivec2{{ vector }},
{% endfor %}
};
const int VECTORS_{{ side }} = SHARE_{{ side }}.length();

ivec2 slot_{{ side }}(int v) {
    ivec2 slot = SHARE_{{ side }}[v];
{% for step in share.thread_bits %}
    slot += ivec2{{ step }} * int((gl_SubgroupInvocationID >> {{ loop.index0 }}) & 1u);
{% endfor %}
    return slot;
}

Slice{{ side }} slice_{{ side }}(HALF halves[VECTORS_{{ side }}][LIMBS][LANES]) {
    Slice{{ side }} slice;
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        int first_lane = f * (LANES / SLICE_FRAGMENTS);
        [[unroll]] for (int limb = 0; limb < LIMBS; limb++) {
{% for vector, lane in share.elements %}
            slice.fragments[f][limb][{{ loop.index0 }}] =
                halves[{{ vector }}][limb][first_lane + {{ lane }}];
{% endfor %}
        }
    }
    return slice;
}

{% endfor %}
void split(float values[LANES], out HALF halves[LIMBS][LANES]) {
    [[unroll]] for (int lane = 0; lane < LANES; lane++) {
        [[unroll]] for (int limb = 0; limb < LIMBS; limb++) {
            halves[limb][lane] = take_limb(values[lane]);
        }
    }
}

void multiply_add(SliceA a, SliceB b, inout FRAGMENT_SUM total) {
{% if engine.limbs == 1 %}
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        total = coopMatMulAdd(a.fragments[f][0], b.fragments[f][0], total);
    }
{% else %}
    // The product of the two low limbs is too small to matter.
    FRAGMENT_SUM sum = FRAGMENT_SUM(0.0);
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        sum = coopMatMulAdd(a.fragments[f][1], b.fragments[f][0], sum);
        sum = coopMatMulAdd(a.fragments[f][0], b.fragments[f][1], sum);
    }
    // The low limb of an infinity is NaN, and the high limbs alone then have the answer.
    const float FINITE_FLOOR = -3e38;
    [[unroll]] for (int e = 0; e < sum.length(); e++) sum[e] = number_max(sum[e], FINITE_FLOOR);
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        sum = coopMatMulAdd(a.fragments[f][0], b.fragments[f][0], sum);
    }
    // Matrix units truncate as they add, which would bias a long sum towards zero.
    total = total + sum;
{% endif %}
}

// For each operand, `fetch` asks for the words of a slice, and `fill` later makes it of them.
// A slice is given as its run and its phase.
{% for name, operand in operands.items() %}
{% set side = "A" if loop.first else "B" %}
struct Fetched_{{ name }} { Words_load_{{ name }} words[VECTORS_{{ side }}][{{ operand.limbs }}]; };

// Rows past the end repeat the last one, and their results are never used.
ivec2 place_{{ name }}(int first_row, int v) {
    ivec2 place = slot_{{ side }}(v) + ivec2(first_row, 0);
{% if operand.last_row is not none %}
    place.x = min(place.x, {{ size(operand.last_row) }});
{% endif %}
    return place;
}

Fetched_{{ name }} fetch_{{ name }}(int item, int first_row, ivec2 slice) {
    Fetched_{{ name }} fetched;
    [[unroll]] for (int v = 0; v < VECTORS_{{ side }}; v++) {
        ivec2 place = place_{{ name }}(first_row, v);
        [[unroll]] for (int limb = 0; limb < {{ operand.limbs }}; limb++) {
            fetched.words[v][limb] = prefetch_load_{{ name }}(
                item, place.x, slice.x, slice.y, place.y, limb);
        }
    }
    return fetched;
}

Slice{{ side }} fill_{{ name }}(int item, int first_row, ivec2 slice, Fetched_{{ name }} fetched) {
    HALF halves[VECTORS_{{ side }}][LIMBS][LANES];
    [[unroll]] for (int v = 0; v < VECTORS_{{ side }}; v++) {
        ivec2 place = place_{{ name }}(first_row, v);
{% if operand.moves_halves %}
        [[unroll]] for (int limb = 0; limb < LIMBS; limb++) {
            uvec4 words = load_{{ name }}(
                item, place.x, slice.x, slice.y, place.y, limb, fetched.words[v][limb]);
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                halves[v][limb][lane] = element(words, lane);
            }
        }
{% else %}
        float values[LANES] = load_{{ name }}(
            item, place.x, slice.x, slice.y, place.y, 0, fetched.words[v][0]);
        split(values, halves[v]);
{% endif %}
    }
    return slice_{{ side }}(halves);
}

{% endfor %}
