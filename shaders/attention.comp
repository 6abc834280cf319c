// Flash attention: over blocks of keys, with a running maximum and sum for the softmax.
//
// In each step the workgroup moves some keys and values to shared memory. A warp, which is a
// subgroup, multiplies its queries by a block of keys, turns the products into weights, and adds
// the weighted values to its results. Key warps share the blocks, and join at the end.

const int LANES = {{ engine.lanes }};
const int LIMBS = {{ engine.limbs }};
const ivec3 FRAGMENT = ivec3({{ engine.rows }}, {{ engine.columns }}, {{ engine.depth }});
const int FRAGMENTS = {{ tile.fragments }};
const int QUERY_WARPS = {{ tile.query_warps }};
const int KEY_WARPS = {{ tile.key_warps }};
const int WARP_ROWS = FRAGMENTS * FRAGMENT.x;
const int ROWS = QUERY_WARPS * WARP_ROWS;
const int BLOCK = FRAGMENT.z;
const int STEP_KEYS = KEY_WARPS * BLOCK;
const int BUFFERS = {{ tile.buffers }};
const int DEPTH = {{ depth }}, WIDTH = {{ width }};
// Of wide heads. A workgroup stages its queries part by part, and has one part of the values.
const int PARTS = {{ parts }};
const int QUERY_SLICES = DEPTH / FRAGMENT.z;
const int VALUE_FRAGMENTS = WIDTH / FRAGMENT.y;
const float LOWEST = -3.4028234e38;  // and not minus infinity, from which nothing can be subtracted
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor;
const int BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;
#define PART remainder(GROUP, PARTS)
#define QUERIES {{ size(queries) }}
#define KEYS {{ size(keys) }}
#define REPEAT [[{{ unroll_on_gpu }}]]
#define EACH_FRAGMENT [[unroll]] for (int i = 0; i < FRAGMENTS; i++)
#define EACH_VECTOR [[unroll]] for (int v = 0; v < VECTORS_A; v++)
#define EACH_LANE [[unroll]] for (int lane = 0; lane < LANES; lane++)
#define EACH_LIMB [[unroll]] for (int limb = 0; limb < LIMBS; limb++)

shared uvec4 staged[{{ shared.vectors }}];

{{ functions }}
{% include "fragments.glsl" %}
{% include "attention/staging.glsl" %}

SliceA queries[FRAGMENTS][QUERY_SLICES];
FRAGMENT_SUM results[FRAGMENTS][VALUE_FRAGMENTS];
// For the row of each of a thread's vectors. `total` has only this thread's weights.
float highest[FRAGMENTS][VECTORS_A];
float total[FRAGMENTS][VECTORS_A];
int own_queries[FRAGMENTS][VECTORS_A];
int ends[FRAGMENTS][VECTORS_A];  // the first key that the query does not see

{% for name, combine in (("maximum", "max(%s, %s)"), ("sum", "%s + %s")) %}
// Over all vectors and threads that share a row.
float row_{{ name }}(float values[VECTORS_A], int v) {
    float result = values[v];
    [[unroll]] for (int other = 0; other < VECTORS_A; other++) {
        if (other != v && SHARE_A[other].x == SHARE_A[v].x) {
            result = {{ combine % ("result", "values[other]") }};
        }
    }
{% for row, vector in engine.shares[0].thread_bits %}
{% if vector %}
    result = {{ combine % ("result", "subgroupShuffleXor(result, %d)" % 2 ** loop.index0) }};
{% endif %}
{% endfor %}
    return result;
}

{% endfor %}
float[LANES] staged_floats(int start) {
    float values[LANES];
    EACH_LANE values[lane] = uintBitsToFloat(staged[start + lane / 4][lane % 4]);
    return values;
}

// The row in the workgroup of one of the warp's queries, with a set of rows for each key warp.
int warp_row(int i) { return int(gl_SubgroupID) * WARP_ROWS + i * FRAGMENT.x; }

// The products of the warp's queries and a block of keys, and then their logits.
float scores[FRAGMENTS][VECTORS_A][LANES];

{% set route = "in_registers" if engine.sums_lie_as_a else "through_shared" %}
{% include "attention/" ~ route ~ ".glsl" %}

void multiply_by_keys(int keys_start) {
    REPEAT for (int f = 0; f < BLOCK / FRAGMENT.y; f++) {
        FRAGMENT_SUM products[FRAGMENTS];
        EACH_FRAGMENT products[i] = FRAGMENT_SUM(0.0);
        [[unroll]] for (int slice = 0; slice < QUERY_SLICES; slice++) {
            SliceB keys = staged_slice_k(keys_start + f * FRAGMENT.y * STRIDE_k, slice);
            EACH_FRAGMENT multiply_add(queries[i][slice], keys, products[i]);
        }
        EACH_FRAGMENT keep_products(i, f, products[i]);
    }
    collect_products();
}

// Of the block from `first_key` on, which lies at `start`.
void find_logits(int item, int first_key, int start) {
    int first_vector = quotient(first_key, LANES);
    Words_logits words[FRAGMENTS][VECTORS_A];
    EACH_FRAGMENT EACH_VECTOR {
        words[i][v] = prefetch_logits(item, own_queries[i][v], first_vector + slot_A(v).y);
    }
    multiply_by_keys(start);
    EACH_FRAGMENT EACH_VECTOR {
        int vector = first_vector + slot_A(v).y;
        scores[i][v] = logits(item, own_queries[i][v], vector, scores[i][v], words[i][v]);
    }
}

{% include "attention/softmax.glsl" %}

void add_values(int start, int key) {
    REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) {
        SliceB values = staged_values(start + SIZE_k, key, j);
        EACH_FRAGMENT multiply_add(weights[i], values, results[i][j]);
    }
}

{% include "attention/joining.glsl" %}

{% if has_limit %}
shared int farthest_end;

{% endif %}
// Also returns how many keys some query of the workgroup sees. It ends in a barrier.
int take_up_queries(int item, int corner) {
    int first_row = remainder(warp_row(0), ROWS), farthest = 1;
    EACH_FRAGMENT EACH_VECTOR {
        own_queries[i][v] = min(corner + first_row + i * FRAGMENT.x + slot_A(v).x, QUERIES - 1);
{% if has_limit %}
        ends[i][v] = clamp(limit(item, own_queries[i][v])[0], 0, KEYS);
{% else %}
        ends[i][v] = KEYS;
{% endif %}
        farthest = max(farthest, ends[i][v]);
        highest[i][v] = LOWEST;
        total[i][v] = 0.0;
    }
{% if has_limit %}
    if (THREAD == 0) farthest_end = 1;
{% endif %}
    [[unroll]] for (int part = 0; part < PARTS; part++) {
        const int SLICES = QUERY_SLICES / PARTS;
        if (part > 0) barrier();
        stage_q(item, corner, part, 0);
        if (part + 1 < PARTS) fetch_q(item, corner, part + 1);
        barrier();
        EACH_FRAGMENT [[unroll]] for (int slice = 0; slice < SLICES; slice++) {
            int start = (first_row + i * FRAGMENT.x) * STRIDE_q;
            queries[i][part * SLICES + slice] = staged_slice_q(start, slice);
        }
    }
    EACH_FRAGMENT REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) results[i][j] = FRAGMENT_SUM(0.0);
{% if has_limit %}
    atomicMax(farthest_end, farthest);
{% endif %}
    barrier();
    return {{ "farthest_end" if has_limit else "KEYS" }};
}

int start_of(int first) {
    return remainder(quotient(first, STEP_KEYS), BUFFERS) * (SIZE_k + SIZE_v);
}

{% if rounding %}
{% include "attention/rounding.glsl" %}

{% endif %}
{% include "attention/" ~ ("lagging" if lags else "in_step") ~ ".glsl" %}

void run() {
    int tiles = (QUERIES + ROWS - 1) / ROWS, tile = quotient(GROUP, PARTS);
{% if has_limit %}
    // Under a causal mask the last queries take longest, so they start first.
    int item = remainder(tile, {{ size(items) }});
    int corner = (tiles - 1 - quotient(tile, {{ size(items) }})) * ROWS;
{% else %}
    int item = quotient(tile, tiles);
    int corner = remainder(tile, tiles) * ROWS;
{% endif %}
    find_places();
    fetch_q(item, corner, 0);
    fetch_k(item, 0, 0);
    fetch_v(item, 0, PART);
    int last = quotient(take_up_queries(item, corner) - 1, STEP_KEYS) * STEP_KEYS;
{% if rounding %}
    measure_rows(item, last);
{% endif %}
    attend(item, last, quotient(warp_row(0), ROWS) * BLOCK);
    finish(item, corner);
}
