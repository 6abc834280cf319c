// Cooperative matrices in slices: as many fragments along K as give each thread whole vectors.
// Where their layout is known, a thread can fill in its own elements from those.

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

uint take_limbs(float first, float second) { return pack_halves(first, second); }
{% else %}
HALF element(uvec4 words, int lane) {
    return uintBitsToBFloat16EXT(unpack16(words[lane / 2])[lane % 2]);
}

// Leaves the rounding error in `value`. A conversion may truncate, and adding to the bits would
// carry out of a NaN whose bits are all set.
uint take_limb_bits(inout float value) {
    const float ABOUT_HALF_AN_ULP_MORE = 1.00276;
    const uint BFLOAT16_BITS = 0xFFFF0000u;
    uint rounded = floatBitsToUint(value * ABOUT_HALF_AN_ULP_MORE);
    value -= uintBitsToFloat(rounded & BFLOAT16_BITS);
    return rounded;
}

HALF take_limb(inout float value) {
    return uintBitsToBFloat16EXT(unpack16(take_limb_bits(value)).y);
}

uint take_limbs(inout float first, inout float second) {
    return pack32(u16vec2(unpack16(take_limb_bits(first)).y, unpack16(take_limb_bits(second)).y));
}

// GLSL.std.450's NMax, which unlike `max` is sure to prefer a number to NaN.
spirv_instruction(set = "GLSL.std.450", id = 80) float number_max(float a, float b);
{% endif %}

{% for side in "AB" %}
{% set share = engine.shares[loop.index0] %}
// Not a struct, on which Mesa's compiler for Intel crashes.
#define Slice{{ side }} FRAGMENT_{{ side }}[SLICE_FRAGMENTS][LIMBS]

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
            slice[f][limb][{{ loop.index0 }}] =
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

// A loader gives a vector either as packed halves or as numbers.
uvec4[LIMBS] limb_words(float values[LANES]) {
    uvec4 words[LIMBS];
    [[unroll]] for (int limb = 0; limb < LIMBS; limb++) {
        [[unroll]] for (int i = 0; i < LANES / 2; i++) {
            words[limb][i] = take_limbs(values[2 * i], values[2 * i + 1]);
        }
    }
    return words;
}

{% if engine.limbs == 1 %}
uvec4[LIMBS] limb_words(uvec4 words) { return uvec4[LIMBS](words); }

{% endif %}
void multiply_add(SliceA a, SliceB b, inout FRAGMENT_SUM total) {
{% if engine.limbs == 1 %}
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        total = coopMatMulAdd(a[f][0], b[f][0], total);
    }
{% else %}
    // The product of the two low limbs is too small to matter.
    FRAGMENT_SUM sum = FRAGMENT_SUM(0.0);
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        sum = coopMatMulAdd(a[f][1], b[f][0], sum);
        sum = coopMatMulAdd(a[f][0], b[f][1], sum);
    }
{% if not assumes_finite | default %}
    // The low limb of an infinity is NaN, and the high limbs alone then have the answer.
    const float FINITE_FLOOR = -3e38;
    [[unroll]] for (int e = 0; e < sum.length(); e++) sum[e] = number_max(sum[e], FINITE_FLOOR);
{% endif %}
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) {
        sum = coopMatMulAdd(a[f][0], b[f][0], sum);
    }
    // Matrix units truncate as they add, which would bias a long sum towards zero.
    total = total + sum;
{% endif %}
}
