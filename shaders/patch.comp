// A workgroup computes a patch of a product's pixels, and slides a window over it.
//
// The rows of its tile are the patch, which is all that its region of the result depends on.
// Neighbouring patches overlap, and each computes those pixels for itself.

{% include "tile.glsl" %}

const ivec2 REGION = ivec2({{ region[1] }}, {{ region[0] }});  // in blocks
const int PATCH_WIDTH = {{ patch_width }};
// In pixels of the patch.
const ivec2 BLOCK_STEP = ivec2({{ size(block_step[1]) }}, {{ size(block_step[0]) }});
const int LINE_STEP = {{ size(line_step) }};
const int QUADS_ACROSS = TILE.y / 4;
const int SLOTS = REGION.x * REGION.y * QUADS_ACROSS;
const int ROUNDS = (SLOTS + THREADS - 1) / THREADS;
#define EACH_ROUND \
    [[{{ unroll_on_gpu }}]] for (int round = 0; round < ROUNDS; round++) \
        if (round * THREADS + THREAD < SLOTS)

T[4] from_words(uvec4 words) {
    vec4 values = uintBitsToFloat(words);
    return T[](values.x, values.y, values.z, values.w);
}

uvec4 to_words(T a, T b, T c, T d) { return floatBitsToUint(vec4(a, b, c, d)); }

T[4] load_input(int block, int quad, int plane, int line, int column) {
    ivec2 pixel = ivec2(remainder(block, REGION.x), quotient(block, REGION.x)) * BLOCK_STEP
        + ivec2(column, line * LINE_STEP);
    return from_words(staged[(pixel.y * PATCH_WIDTH + pixel.x) * RESULT_STRIDE + quad]);
}

{% if weighted %}
const int WEIGHTS = {{ taps[0] * taps[1] }} * QUADS_ACROSS;
const int OWN_WEIGHTS = (WEIGHTS + THREADS - 1) / THREADS;
shared uvec4 staged_weights[WEIGHTS];
Words_weights weight_words[OWN_WEIGHTS];

// Which tap and which quad of channels a thread moves. Spare threads repeat the last one.
ivec2 weight_slot(int i, int first_quad) {
    int slot = min(i * THREADS + THREAD, WEIGHTS - 1);
    return ivec2(quotient(slot, QUADS_ACROSS), first_quad + remainder(slot, QUADS_ACROSS));
}

void fetch_weights(int first_quad) {
    [[unroll]] for (int i = 0; i < OWN_WEIGHTS; i++) {
        ivec2 slot = weight_slot(i, first_quad);
        weight_words[i] = prefetch_weights(slot.x, slot.y);
    }
}

void stage_weights(int first_quad) {
    [[unroll]] for (int i = 0; i < OWN_WEIGHTS; i++) {
        ivec2 slot = weight_slot(i, first_quad);
        T w[4] = weights(slot.x, slot.y, weight_words[i]);
        int place = i * THREADS + THREAD;
        if (place < WEIGHTS) staged_weights[place] = to_words(w[0], w[1], w[2], w[3]);
    }
}

T[4] load_weight(int quad, int plane, int line, int tap) {
    return from_words(staged_weights[(line * {{ taps[0] }} + tap) * QUADS_ACROSS + quad]);
}

{% endif %}
{% include "sliding.glsl" %}
{% if projection %}
{% include "projection.glsl" %}
{% endif %}
{% set ending = "finish_window" if projection else "store" %}

Words_activate activation_words[RESULTS];
Words_{{ ending }} ending_words[ROUNDS][PIXELS.y];

// The block and the quad of channels that a thread slides over.
ivec2 window_slot(int round) {
    int block = round * (THREADS / QUADS_ACROSS) + quotient(THREAD, QUADS_ACROSS);
    return ivec2(min(block, REGION.x * REGION.y - 1), remainder(THREAD, QUADS_ACROSS));
}

void prefetch_epilogues(int item, ivec2 corner) {
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 position = result_position(corner, 0, i);
        activation_words[i] = prefetch_activate(item, position.x, position.y);
    }
    [[unroll]] for (int round = 0; round < ROUNDS; round++) {
        ivec2 slot = window_slot(round) + ivec2(0, quotient(corner.y, 4));
        [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
            ending_words[round][y] = prefetch_{{ ending }}(item, slot.x, slot.y, y, 0);
        }
    }
}

// Turns a vector of sums into the window's input, in the place of the first warp's part.
void activate_in_place(int item, ivec2 corner, int i) {
    ivec2 slot = result_slot(i), position = result_position(corner, 0, i);
    if (!has_result(i) || slot.x >= ROWS) return;
    T v[LANES] = activate(item, position.x, position.y, staged_totals(slot), activation_words[i]);
    [[unroll]] for (int lane = 0; lane < LANES; lane += 4) {
        staged[slot.x * RESULT_STRIDE + (slot.y * LANES + lane) / 4] =
            to_words(v[lane], v[lane + 1], v[lane + 2], v[lane + 3]);
    }
}

void run() {
    int tiles_across = (COLUMNS + TILE.y - 1) / TILE.y;
    int item = quotient(GROUP, tiles_across);
    ivec2 corner = ivec2(0, remainder(GROUP, tiles_across) * TILE.y);
    int first_quad = quotient(corner.y, 4);
    ivec3 warp = own_warp();

    if (PREFETCHES) prefetch_epilogues(item, corner);
{% if weighted %}
    fetch_weights(first_quad);
{% endif %}
    multiply_steps(item, corner, warp, 0, STEPS);
    stage_sums(warp, 0);
    if (!PREFETCHES) prefetch_epilogues(item, corner);
{% if weighted %}
    stage_weights(first_quad);
{% endif %}
{% if projection %}
    prefetch_projection(item);
{% endif %}
    barrier();
    [[{{ unroll_on_gpu }}]] for (int i = 0; i < RESULTS; i++) {
        activate_in_place(item, corner, i);
    }
    barrier();

{% if projection %}
    uvec4 finished[ROUNDS][PIXELS.y];
{% endif %}
    EACH_ROUND {
        ivec2 slot = window_slot(round);
        slide(slot.x, slot.y, 0, 1);
        [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
{% if projection %}
            T v[4] = finish_window(item, slot.x, slot.y, y, 0, totals[y][0], ending_words[round][y]);
            finished[round][y] = to_words(v[0], v[1], v[2], v[3]);
{% else %}
            store(item, slot.x, first_quad + slot.y, y, 0, totals[y][0], ending_words[round][y]);
{% endif %}
        }
    }
{% if projection %}

    barrier();
    EACH_ROUND {
        ivec2 slot = window_slot(round);
        [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
            staged[(slot.x * PIXELS.y + y) * RESULT_STRIDE + slot.y] = finished[round][y];
        }
    }
    barrier();
    project(item);
{% endif %}
}
