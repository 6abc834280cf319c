// A workgroup computes one tile of a product, or its share of that tile's K.

{% set has_moments = joins or takes %}
{% if has_moments %}
// What the epilogue and `product_moments.glsl` pass to each other.
float kept[{{ engine.lanes }}];
bool is_kept;
{% for join in joins %}
float planes{{ loop.index0 }}[3][1];
{% endfor %}

{% endif %}
{% include "tile.glsl" %}
{% if has_moments %}
{% include "product_moments.glsl" %}
{% endif %}

const int SPLITS = {{ tile.splits }};

{% if unaligned | default %}
{% include "unaligned_rows.glsl" %}
{% else %}
Words_store epilogue_words[RESULTS];

void prefetch_epilogue(int item, ivec2 corner, int pass) {
    if (!PREFETCHES) return;
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 position = result_position(corner, pass, i);
        epilogue_words[i] = prefetch_store(item, position.x, position.y);
    }
}

void finish_vector(int item, ivec2 corner, int pass, int i, T totals[LANES], Words_store words) {
    ivec2 position = result_position(corner, pass, i);
    if (!has_result(i)) return;
{% if has_moments %}
    before_store(position.x - corner.x);
{% endif %}
    store(item, position.x, position.y, totals, words);
{% if takes %}
    after_store(item, position);
{% endif %}
}

void finish(int item, ivec2 corner, int pass, int i, T totals[LANES]) {
    ivec2 position = result_position(corner, pass, i);
    Words_store words =
        PREFETCHES ? epilogue_words[i] : prefetch_store(item, position.x, position.y);
    finish_vector(item, corner, pass, i, totals, words);
}

{% if engine.rolls_epilogue %}
// In a loop, which asks for the operands of each vector while it finishes the one before.
void finish_in_turn(int item, ivec2 corner, int pass) {
    ivec2 position = result_position(corner, pass, 0);
    Words_store words = prefetch_store(item, position.x, position.y);
    barrier();
    [[dont_unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 next = result_position(corner, pass, min(i + 1, RESULTS - 1));
        Words_store next_words = prefetch_store(item, next.x, next.y);
        finish_vector(item, corner, pass, i, staged_totals(result_slot(i)), words);
        words = next_words;
    }
}

{% endif %}
{% if split_k %}
#define PARTIAL uvec4
{% include "split_k.glsl" %}

int partial_index(int group, int pass, int i, int quad) {
    ivec2 slot = result_slot(i);
    return ((group * (LANES / 4) + quad) * TILE.x + pass * BAND_ROWS + slot.x) * RESULT_VECTORS
        + slot.y;
}

void store_partial(int pass, int i, T totals[LANES]) {
    [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
        uvec4 words;
        [[unroll]] for (int j = 0; j < 4; j++) {
            words[j] = to_bits_{{ type }}32(totals[quad * 4 + j]);
        }
        if (has_result(i)) partials[partial_index(GROUP, pass, i, quad)] = words;
    }
}

void join_splits(int tile, int item, ivec2 corner) {
    for (int pass = 0; pass < PASSES; pass++) {
        prefetch_epilogue(item, corner, pass);
        T totals[RESULTS][LANES];
        [[unroll]] for (int i = 0; i < RESULTS; i++) {
            [[unroll]] for (int split = 0; split < SPLITS; split++) {
                [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
                    add_partial(totals[i], split, quad,
                             partials[partial_index(tile * SPLITS + split, pass, i, quad)]);
                }
            }
        }
        [[unroll]] for (int i = 0; i < RESULTS; i++) finish(item, corner, pass, i, totals[i]);
    }
}

{% endif %}
// A small tile has registers to spare for the epilogue's operands from the start.
const bool EARLY = SPLITS == 1 && RESULTS * PASSES <= min(4, {{ core.prefetched_results }});
{% if joins %}
const bool EARLY_PARTS = EARLY && {{ early_parts | lower }};
{% endif %}

void finish_band(int item, ivec2 corner, ivec3 warp, int pass) {
    if (pass > 0) barrier();
    stage_sums(warp, pass);
{% if engine.rolls_epilogue and not split_k %}
    if (RESULTS > 1) {
        finish_in_turn(item, corner, pass);
        return;
    }
{% endif %}
    if (SPLITS == 1 && (pass > 0 || !EARLY)) prefetch_epilogue(item, corner, pass);
{% if joins %}
    if (pass == 0 && !EARLY_PARTS) fetch_parts(item, corner);
    if (pass == 0) join_parts();
{% endif %}
    barrier();
    [[{{ unroll_on_gpu }}]] for (int i = 0; i < RESULTS; i++) {
{% if split_k %}
        store_partial(pass, i, staged_totals(result_slot(i)));
{% else %}
        finish(item, corner, pass, i, staged_totals(result_slot(i)));
{% endif %}
    }
}
{% endif %}

void run() {
    int tiles_across = (COLUMNS + TILE.y - 1) / TILE.y;
    int tiles_down = (ROWS + TILE.x - 1) / TILE.x;
    int tile = quotient(GROUP, SPLITS);
    int split = remainder(GROUP, SPLITS);
    int tile_row = quotient(tile, tiles_across);
    int item = quotient(tile_row, tiles_down);
    ivec2 corner = ivec2(remainder(tile_row, tiles_down), remainder(tile, tiles_across)) * TILE.xy;
    ivec3 warp = own_warp();

{% if not unaligned | default %}
    if (EARLY) prefetch_epilogue(item, corner, 0);
{% endif %}
{% if joins %}
    if (EARLY_PARTS) fetch_parts(item, corner);
{% endif %}
    multiply_steps(
        item, corner, warp, quotient(split * STEPS, SPLITS), quotient((split + 1) * STEPS, SPLITS));
    // Written out: if a driver kept this as a loop, the sums would move from registers to memory.
{% for pass in range(tile.passes) %}
    finish_band(item, corner, warp, {{ pass }});
{% endfor %}
{% if split_k %}
    if (!arrives_last(tile, SPLITS)) return;
    join_splits(tile, item, corner);
{% endif %}
{% if takes == "columns" %}
    after_tile(tile_row, corner);
{% endif %}
}
