// One tile of A times the transpose of B.
//
// A workgroup's teams each multiply a few fragments of the tile, over their share of K. A team is
// a subgroup with cooperative matrices or else one thread. At the end the totals go through shared
// memory, so that an epilogue can work on whole vectors.

const int LANES = {{ engine.lanes }};
const int PARTS = {{ engine.parts }};
const int TEAM = {{ engine.team }};
const ivec3 FRAGMENT = ivec3({{ engine.rows }}, {{ engine.columns }}, {{ engine.depth }});
const ivec3 FRAGMENTS = ivec3{{ tile.fragments }};
const ivec3 TEAMS = ivec3{{ tile.teams }};
const ivec3 TILE = FRAGMENT * FRAGMENTS * TEAMS;
const int PASSES = {{ tile.passes }};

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
{% include "mma/" ~ engine.name ~ ".glsl" %}

// The first part replaces the totals, since adding it to zeros would cost as much as a bias.
void add_part(inout T totals[LANES], int part, int quad, uvec4 words) {
    [[unroll]] for (int i = 0; i < 4; i++) {
        T value = from_bits_{{ type }}32(words[i]);
        totals[quad * 4 + i] = part == 0 ? value : totals[quad * 4 + i] + value;
    }
}

// A vector of the band in shared memory, summed over the teams that shared K.
T[LANES] staged_totals(ivec2 slot) {
    T totals[LANES];
    [[unroll]] for (int layer = 0; layer < TEAMS.z; layer++) {
        int start = (layer * BAND_ROWS + slot.x) * RESULT_STRIDE + slot.y * (LANES / 4);
        [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
            add_part(totals, layer, quad, staged[start + quad]);
        }
    }
    return totals;
}

// The row in its band and the vector of the results that a thread finishes.
ivec2 result_slot(int i) {
{% if scatters %}
    // A vector's lanes are stored apart, so neighbouring threads take neighbouring rows.
    int slot = min(i * THREADS + THREAD, BAND_SLOTS - 1);
    return ivec2(remainder(slot, BAND_ROWS), quotient(slot, BAND_ROWS));
{% else %}
    int row = i * (THREADS / RESULT_VECTORS) + quotient(THREAD, RESULT_VECTORS);
    return ivec2(
        BAND_SLOTS % THREADS == 0 ? row : min(row, BAND_ROWS - 1),
        remainder(THREAD, RESULT_VECTORS));
{% endif %}
}

bool has_result(int i) { return BAND_SLOTS % THREADS == 0 || i * THREADS + THREAD < BAND_SLOTS; }

ivec2 result_position(ivec2 corner, int pass, int i) {
    return ivec2(corner.x + pass * BAND_ROWS, quotient(corner.y, LANES)) + result_slot(i);
}

ivec3 own_team() {
    int member = quotient(THREAD, TEAM);
    return ivec3(
        remainder(quotient(member, TEAMS.y), TEAMS.x),
        remainder(member, TEAMS.y),
        quotient(member, TEAMS.x * TEAMS.y));
}
