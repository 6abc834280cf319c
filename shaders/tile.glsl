// One tile of A times the transpose of B.
//
// A workgroup's warps each multiply a few fragments of the tile, over their share of K. A warp is
// a subgroup with cooperative matrices or else one thread. At the end the totals go through shared
// memory, so that an epilogue can work on whole vectors.

const int LANES = {{ engine.lanes }};
const int LIMBS = {{ engine.limbs }};
const int WARP = {{ engine.warp }};
const ivec3 FRAGMENT = ivec3({{ engine.rows }}, {{ engine.columns }}, {{ engine.depth }});
const ivec3 FRAGMENTS = ivec3{{ tile.fragments }};
const ivec3 WARPS = ivec3{{ tile.warps }};
const ivec3 TILE = FRAGMENT * FRAGMENTS * WARPS;
const int PASSES = {{ tile.passes }};

const int RESULT_STRIDE = {{ tile.result_stride }};
const int BAND_ROWS = TILE.x / PASSES;
const int RESULT_VECTORS = TILE.y / LANES;
const int BAND_SLOTS = BAND_ROWS * RESULT_VECTORS;
const int RESULTS = (BAND_SLOTS + THREADS - 1) / THREADS;  // vectors of a band for each thread
const bool PREFETCHES = RESULTS <= {{ core.prefetched_results }};  // for all of them at once
#define ROWS {{ size(rows) }}
#define COLUMNS {{ size(columns) }}
#define STEPS {{ size(steps) }}
#define T {{ type }}

shared uvec4 staged[{{ shared_vectors | default(tile.shared_vectors) }}];

{{ functions }}
{% include "mma/" ~ engine.name ~ ".glsl" %}

// The first partial replaces the totals, since adding it to zeros would cost as much as a bias.
void add_partial(inout T totals[LANES], int partial, int quad, uvec4 words) {
    [[unroll]] for (int i = 0; i < 4; i++) {
        T value = from_bits_{{ type }}32(words[i]);
        totals[quad * 4 + i] = partial == 0 ? value : totals[quad * 4 + i] + value;
    }
}

// A vector of the band in shared memory, summed over the warps that shared K.
T[LANES] staged_totals(ivec2 slot) {
    T totals[LANES];
    [[unroll]] for (int k_warp = 0; k_warp < WARPS.z; k_warp++) {
        int start = (k_warp * BAND_ROWS + slot.x) * RESULT_STRIDE + slot.y * (LANES / 4);
        [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
            add_partial(totals, k_warp, quad, staged[start + quad]);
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

ivec3 own_warp() {
    int member = quotient(THREAD, WARP);
    // Four neighbouring threads form a square, so that shared memory serves them in pairs.
    const bool IS_SQUARED = WARP == 1 && WARPS.y > 2;
    if (IS_SQUARED && ((member & 2) == 0) != ((member & WARPS.y) == 0)) member ^= 2 | WARPS.y;
    return ivec3(
        remainder(quotient(member, WARPS.y), WARPS.x),
        remainder(member, WARPS.y),
        quotient(member, WARPS.x * WARPS.y));
}
