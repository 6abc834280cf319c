// A workgroup computes one tile of A times the transpose of B.
//
// Its teams each multiply a few fragments of the tile, over their share of K. A team is a subgroup
// with cooperative matrices or else one thread. At the end the totals go through shared memory,
// so that the epilogue can store whole vectors.

const int LANES = {{ engine.lanes }};
const int PARTS = {{ engine.parts }};
const int TEAM = {{ engine.team }};
const ivec3 FRAGMENT = ivec3({{ engine.rows }}, {{ engine.columns }}, {{ engine.depth }});
const ivec3 FRAGMENTS = ivec3{{ tile.fragments }};
const ivec3 TEAMS = ivec3{{ tile.teams }};
const ivec3 TILE = FRAGMENT * FRAGMENTS * TEAMS;
const int PASSES = {{ tile.passes }};
const int SPLITS = {{ tile.splits }};

const int RESULT_STRIDE = {{ tile.result_stride }};
const int BAND_ROWS = TILE.x / PASSES;
const int RESULT_VECTORS = TILE.y / LANES;
const int BAND_SLOTS = BAND_ROWS * RESULT_VECTORS;
const int RESULTS = (BAND_SLOTS + THREADS - 1) / THREADS;  // vectors of a band for each thread
#define ROWS {{ size(rows) }}
#define COLUMNS {{ size(columns) }}
#define STEPS {{ size(steps) }}
#define T {{ type }}

shared uvec4 staged[{{ tile.shared_vectors }}];

{{ functions }}
{% include "matmul_matrices.glsl" if engine.matrix_type else "matmul_fma.glsl" %}

void add_words(inout T totals[LANES], int quad, uvec4 words) {
    [[unroll]] for (int i = 0; i < 4; i++) totals[quad * 4 + i] += from_bits_{{ type }}32(words[i]);
}

T[LANES] zeros() {
    T totals[LANES];
    [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] = T(0);
    return totals;
}

// A vector of the band in shared memory, summed over the teams that shared K.
T[LANES] staged_totals(ivec2 slot) {
    T totals[LANES] = zeros();
    [[unroll]] for (int layer = 0; layer < TEAMS.z; layer++) {
        int start = (layer * BAND_ROWS + slot.x) * RESULT_STRIDE + slot.y * (LANES / 4);
        [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
            add_words(totals, quad, staged[start + quad]);
        }
    }
    return totals;
}

// The row in its band and the vector of the results that a thread finishes.
ivec2 result_slot(int i) {
    int row = i * (THREADS / RESULT_VECTORS) + quotient(THREAD, RESULT_VECTORS);
    return ivec2(
        BAND_SLOTS % THREADS == 0 ? row : min(row, BAND_ROWS - 1),
        remainder(THREAD, RESULT_VECTORS));
}

bool has_result(int i) { return BAND_SLOTS % THREADS == 0 || i * THREADS + THREAD < BAND_SLOTS; }

ivec2 result_position(ivec2 corner, int pass, int i) {
    return ivec2(corner.x + pass * BAND_ROWS, quotient(corner.y, LANES)) + result_slot(i);
}

Words_store epilogue_words[RESULTS];

void prefetch_epilogue(int item, ivec2 corner, int pass) {
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 position = result_position(corner, pass, i);
        epilogue_words[i] = prefetch_store(item, position.x, position.y);
    }
}

void finish(int item, ivec2 corner, int pass, int i, T totals[LANES]) {
    ivec2 position = result_position(corner, pass, i);
    if (has_result(i)) store(item, position.x, position.y, totals, epilogue_words[i]);
}

{% if hand_over %}
#define PARTIAL uvec4
{% include "last_arrival.glsl" %}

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
    if (!arrives_last(tile, SPLITS)) return;
    for (int pass = 0; pass < PASSES; pass++) {
        prefetch_epilogue(item, corner, pass);
        T totals[RESULTS][LANES];
        [[unroll]] for (int i = 0; i < RESULTS; i++) {
            totals[i] = zeros();
            [[unroll]] for (int split = 0; split < SPLITS; split++) {
                [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
                    add_words(totals[i], quad,
                              partials[partial_index(tile * SPLITS + split, pass, i, quad)]);
                }
            }
        }
        [[unroll]] for (int i = 0; i < RESULTS; i++) finish(item, corner, pass, i, totals[i]);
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
    int member = quotient(THREAD, TEAM);
    ivec3 team = ivec3(
        remainder(quotient(member, TEAMS.y), TEAMS.x),
        remainder(member, TEAMS.y),
        quotient(member, TEAMS.x * TEAMS.y));

    // A small tile has registers to spare for the epilogue's operands from the start.
    const bool EARLY = SPLITS == 1 && RESULTS * PASSES <= 4;
    if (EARLY) prefetch_epilogue(item, corner, 0);
    multiply_steps(
        item, corner, team, quotient(split * STEPS, SPLITS), quotient((split + 1) * STEPS, SPLITS));

    [[unroll]] for (int pass = 0; pass < PASSES; pass++) {
        if (pass > 0) barrier();
        stage_sums(team, pass);
        if (SPLITS == 1 && (pass > 0 || !EARLY)) prefetch_epilogue(item, corner, pass);
        barrier();
        [[{{ "unroll" if unroll else "dont_unroll" }}]] for (int i = 0; i < RESULTS; i++) {
{% if hand_over %}
            store_partial(pass, i, staged_totals(result_slot(i)));
{% else %}
            finish(item, corner, pass, i, staged_totals(result_slot(i)));
{% endif %}
        }
    }
{% if hand_over %}
    join_splits(tile, item, corner);
{% endif %}
}
