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
{{ "uvec4" if operand.packed else "T[LANES]" }} fetched_{{ name }}[PREFETCH][{{ loads }}];

// The row and the vector of the slice that a thread moves.
ivec2 slot_{{ name }}(int i) {
{% if operand.rows_first %}
    return ivec2(remainder(i * THREADS + THREAD, {{ extent }}), quotient(i * THREADS + THREAD, {{ extent }}));
{% else %}
    int row = i * (THREADS / SLICE_VECTORS) + quotient(THREAD, SLICE_VECTORS);
    return ivec2(row, remainder(THREAD, SLICE_VECTORS));
{% endif %}
}

void fetch_{{ name }}(int ahead, int item, int first_row, int step) {
    [[unroll]] for (int i = 0; i < {{ loads }}; i++) {
{% if slots % threads %}
        if (i * THREADS + THREAD >= {{ slots }}) continue;
{% endif %}
        ivec2 slot = slot_{{ name }}(i);
        // Rows past the end repeat the last one, and their results are never stored.
{% if name == "a" %}
        int row = min(first_row + slot.x, ROWS - 1);
{% else %}
        int row = min(first_row + column_of(slot.x), COLUMNS - 1);
{% endif %}
        fetched_{{ name }}[ahead][i] = load_{{ name }}(item, row, step, slot.y);
    }
}

void stage_{{ name }}(int ahead, int start) {
    [[unroll]] for (int i = 0; i < {{ loads }}; i++) {
{% if slots % threads %}
        if (i * THREADS + THREAD >= {{ slots }}) continue;
{% endif %}
        ivec2 slot = slot_{{ name }}(i);
{% if operand.may_overflow %}
        bool overflow = false;
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            overflow = overflow || overflows_half(fetched_{{ name }}[ahead][i][lane]);
        }
        report_overflow(overflow);
{% endif %}
        stage_vector(start + slot.x * OPERAND_STRIDE + slot.y, fetched_{{ name }}[ahead][i]);
    }
}

{% endfor %}
void multiply_steps(int item, ivec2 corner, ivec3 team, int first, int end) {
    [[unroll]] for (int ahead = 0; ahead < PREFETCH; ahead++) {
        if (first + ahead >= end) continue;
        fetch_a(ahead, item, corner.x, first + ahead);
        fetch_b(ahead, item, corner.y, first + ahead);
    }
    [[dont_unroll]] for (int base = first; base < end; base += PREFETCH) {
        [[unroll]] for (int ahead = 0; ahead < PREFETCH; ahead++) {
            int step = base + ahead;
            if (step >= end) continue;
            int a_start = remainder(step - first, BUFFERS) * (TILE.x + TILE.y) * OPERAND_STRIDE;
            int b_start = a_start + TILE.x * OPERAND_STRIDE;
            stage_a(ahead, a_start);
            stage_b(ahead, b_start);
            barrier();
            if (step + PREFETCH < end) {
                fetch_a(ahead, item, corner.x, step + PREFETCH);
                fetch_b(ahead, item, corner.y, step + PREFETCH);
            }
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
T[LANES] staged_totals(int row, int vector) {
    T totals[LANES] = zeros();
    [[unroll]] for (int layer = 0; layer < TEAMS.z; layer++) {
        int start = (layer * BAND_ROWS + row) * RESULT_STRIDE + vector * (LANES / 4);
        [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) add_words(totals, quad, staged[start + quad]);
    }
    return totals;
}

// Slots count the vectors of the tile's results, row by row.
void store_slot(int item, ivec2 corner, int slot, T totals[LANES]) {
    int row = corner.x + quotient(slot, RESULT_VECTORS);
    int vector = quotient(corner.y, LANES) + remainder(slot, RESULT_VECTORS);
    if (row < ROWS && vector * LANES < COLUMNS) store(item, row, vector, totals);
}

{% if hand_over %}
#define PARTIAL uvec4
{% include "last_arrival.glsl" %}

int partial_index(int group, int slot, int quad) {
    return (group * (LANES / 4) + quad) * TILE.x * RESULT_VECTORS + slot;
}

void store_partial(int slot, T totals[LANES]) {
    [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
        uvec4 words;
        [[unroll]] for (int i = 0; i < 4; i++) words[i] = to_bits_{{ type }}32(totals[quad * 4 + i]);
        partials[partial_index(GROUP, slot, quad)] = words;
    }
}

void join_splits(int tile, int item, ivec2 corner) {
    if (!arrives_last(tile, SPLITS)) return;
    for (int slot = THREAD; slot < TILE.x * RESULT_VECTORS; slot += THREADS) {
        T totals[LANES] = zeros();
        [[unroll]] for (int split = 0; split < SPLITS; split++) {
            [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
                add_words(totals, quad, partials[partial_index(tile * SPLITS + split, slot, quad)]);
            }
        }
        store_slot(item, corner, slot, totals);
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

    clear_sums();
    multiply_steps(item, corner, team, quotient(split * STEPS, SPLITS), quotient((split + 1) * STEPS, SPLITS));

    const int BAND_SLOTS = BAND_ROWS * RESULT_VECTORS;
    [[unroll]] for (int pass = 0; pass < PASSES; pass++) {
        if (pass > 0) barrier();
        stage_sums(team, pass);
        barrier();
        [[{{ "unroll" if unroll else "dont_unroll" }}]] for (int start = 0; start < BAND_SLOTS; start += THREADS) {
            int slot = start + THREAD;
            if (BAND_SLOTS % THREADS != 0 && slot >= BAND_SLOTS) continue;
            T totals[LANES] = staged_totals(quotient(slot, RESULT_VECTORS), remainder(slot, RESULT_VECTORS));
{% if hand_over %}
            store_partial(pass * BAND_SLOTS + slot, totals);
{% else %}
            store_slot(item, corner, pass * BAND_SLOTS + slot, totals);
{% endif %}
        }
    }
{% if hand_over %}
    join_splits(tile, item, corner);
{% endif %}
}
