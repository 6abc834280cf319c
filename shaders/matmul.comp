// A workgroup computes one tile of A times the transpose of B.
//
// In each step along K it moves a slice of both operands from registers to shared memory,
// starts loading a later slice, and lets its teams multiply. A team is a subgroup with
// cooperative matrices or else one thread, and has a few fragments of the tile. At the end
// the totals go through shared memory, so that the epilogue can store whole vectors.

const int LANES = {{ engine.lanes }};
const int PARTS = {{ engine.parts }};
const int TEAM = {{ engine.team }};
const ivec3 FRAGMENT = ivec3({{ engine.rows }}, {{ engine.columns }}, {{ engine.depth }});
const ivec3 FRAGMENTS = ivec3{{ tile.fragments }};
const ivec3 TEAMS = ivec3{{ tile.teams }};
const ivec3 TILE = FRAGMENT * FRAGMENTS * TEAMS;
const int PREFETCH = {{ tile.prefetch }};
const int BUFFERS = {{ tile.buffers }};
const int PASSES = {{ tile.passes }};
const int SPLITS = {{ tile.splits }};

const int SLICE_VECTORS = TILE.z / LANES;
const int OPERAND_STRIDE = {{ tile.operand_stride }};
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

{% for name, operand in operands.items() %}
{% set extent = tile.rows if name == "a" else tile.columns %}
{% set slots = extent * tile.depth // engine.lanes %}
{% set loads = (slots + threads - 1) // threads %}
Words_load_{{ name }} fetched_{{ name }}[PREFETCH][{{ loads }}];

// The row and the vector of the slice that a thread moves. Spare threads repeat the last row.
ivec2 slot_{{ name }}(int i) {
{% if operand.rows_first %}
    // Elements along K lie apart, so neighbouring threads take neighbouring rows.
    int slot = min(i * THREADS + THREAD, {{ slots - 1 }});
    return ivec2(remainder(slot, {{ extent }}), quotient(slot, {{ extent }}));
{% else %}
    int row = i * (THREADS / SLICE_VECTORS) + quotient(THREAD, SLICE_VECTORS);
    return ivec2({{ "min(row, %d)" % (extent - 1) if slots % threads else "row" }}, remainder(THREAD, SLICE_VECTORS));
{% endif %}
}

// Rows past the end repeat the last one, and their results are never stored.
int row_{{ name }}(int first, ivec2 slot) {
    return min(first + {{ "slot.x, ROWS" if name == "a" else "column_of(slot.x), COLUMNS" }} - 1);
}

void fetch_{{ name }}(int ahead, int item, int first, int step) {
    [[unroll]] for (int i = 0; i < {{ loads }}; i++) {
        ivec2 slot = slot_{{ name }}(i);
        fetched_{{ name }}[ahead][i] = prefetch_load_{{ name }}(item, row_{{ name }}(first, slot), step, slot.y);
    }
}

void stage_{{ name }}(int ahead, int item, int first, int step, int start) {
    [[unroll]] for (int i = 0; i < {{ loads }}; i++) {
{% if slots % threads %}
        if (i * THREADS + THREAD >= {{ slots }}) continue;
{% endif %}
        ivec2 slot = slot_{{ name }}(i);
        int index = start + slot.x * OPERAND_STRIDE + slot.y;
{% set load = "load_%s(item, row_%s(first, slot), step, slot.y, fetched_%s[ahead][i])" % (name, name, name) %}
{% if operand.may_overflow %}
        T values[LANES] = {{ load }};
        [[unroll]] for (int lane = 0; lane < LANES; lane++) check_half(values[lane], true);
        stage_vector(index, values);
{% else %}
        stage_vector(index, {{ load }});
{% endif %}
    }
}

{% endfor %}
void multiply_steps(int item, ivec2 corner, ivec3 team, int first, int end) {
    // Past the end the last slice is fetched again: a branch would keep drivers from moving
    // the address arithmetic out of the loop.
    [[unroll]] for (int ahead = 0; ahead < PREFETCH; ahead++) {
        fetch_a(ahead, item, corner.x, min(first + ahead, end - 1));
        fetch_b(ahead, item, corner.y, min(first + ahead, end - 1));
    }
    [[dont_unroll]] for (int base = first; base < end; base += PREFETCH) {
        [[unroll]] for (int ahead = 0; ahead < PREFETCH; ahead++) {
            int step = base + ahead;
            if (ahead > 0 && step >= end) break;
            int a_start = remainder(step - first, BUFFERS) * (TILE.x + TILE.y) * OPERAND_STRIDE;
            int b_start = a_start + TILE.x * OPERAND_STRIDE;
            stage_a(ahead, item, corner.x, step, a_start);
            stage_b(ahead, item, corner.y, step, b_start);
{% if refetches %}
            fetch_a(ahead, item, corner.x, min(step + PREFETCH, end - 1));
            fetch_b(ahead, item, corner.y, min(step + PREFETCH, end - 1));
{% endif %}
            barrier();
            multiply(team, a_start, b_start);
            if (BUFFERS == 1) barrier();
        }
    }
    if (BUFFERS > 1) barrier();
}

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
        [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) add_words(totals, quad, staged[start + quad]);
    }
    return totals;
}

// The row in its band and the vector of the results that a thread finishes.
ivec2 result_slot(int i) {
    int row = i * (THREADS / RESULT_VECTORS) + quotient(THREAD, RESULT_VECTORS);
    return ivec2(BAND_SLOTS % THREADS == 0 ? row : min(row, BAND_ROWS - 1), remainder(THREAD, RESULT_VECTORS));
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
    return ((group * (LANES / 4) + quad) * TILE.x + pass * BAND_ROWS + slot.x) * RESULT_VECTORS + slot.y;
}

void store_partial(int pass, int i, T totals[LANES]) {
    [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
        uvec4 words;
        [[unroll]] for (int j = 0; j < 4; j++) words[j] = to_bits_{{ type }}32(totals[quad * 4 + j]);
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
                    add_words(totals[i], quad, partials[partial_index(tile * SPLITS + split, pass, i, quad)]);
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
    clear_sums();
    multiply_steps(item, corner, team, quotient(split * STEPS, SPLITS), quotient((split + 1) * STEPS, SPLITS));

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
