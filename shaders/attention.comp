// Attention over blocks of keys, with a running maximum and sum for the softmax.
//
// A warp is a subgroup. For each block it multiplies its queries by the keys, passes the products
// through shared memory to take them up as its next operand, turns them into weights, and adds
// the weighted values to its results. Key warps share the blocks, and join at the end.

const int LANES = {{ engine.lanes }};
const int LIMBS = {{ engine.limbs }};
const ivec3 FRAGMENT = ivec3({{ engine.rows }}, {{ engine.columns }}, {{ engine.depth }});
const int FRAGMENTS = {{ tile.fragments }};
const int QUERY_WARPS = {{ tile.query_warps }};
const int KEY_WARPS = {{ tile.key_warps }};
const int WARP_ROWS = FRAGMENTS * FRAGMENT.x;
const int ROWS = QUERY_WARPS * WARP_ROWS;
const int QUERY_SLICES = {{ slices }};
const int KEY_FRAGMENTS = FRAGMENT.z / FRAGMENT.y;
const int VALUE_FRAGMENTS = {{ width }} / FRAGMENT.y;
const int RESULT_VECTORS = {{ width }} / LANES;
const int ROW_STRIDE = {{ row_stride }};
const float LOWEST = -3.4028234e38;
#define QUERIES {{ size(queries) }}
#define BLOCKS {{ size(blocks) }}
#define REPEAT [[{{ unroll_on_gpu }}]]

// Each has a row for every query of every warp.
shared vec4 staged[KEY_WARPS * ROWS * ROW_STRIDE];
shared float factors[KEY_WARPS * ROWS];
shared vec2 statistics[KEY_WARPS * ROWS];

{{ functions }}
{% include "fragments.glsl" %}
SliceA queries[FRAGMENTS][QUERY_SLICES];
FRAGMENT_SUM results[FRAGMENTS][VALUE_FRAGMENTS];
// For the row of each of a thread's vectors. `total` has only this thread's weights.
float highest[FRAGMENTS][VECTORS_A];
float total[FRAGMENTS][VECTORS_A];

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
float[LANES] staged_vector(int row, int vector) {
    float values[LANES];
    [[unroll]] for (int lane = 0; lane < LANES; lane++) {
        values[lane] = staged[row * ROW_STRIDE + vector * (LANES / 4) + lane / 4][lane % 4];
    }
    return values;
}

void stage(FRAGMENT_SUM fragment, int row, int number) {
    int start = row * ROW_STRIDE + number * (FRAGMENT.y / 4);
    coopMatStore(fragment, staged, start, ROW_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
}

void stage_products(int item, int block, int own_row) {
    REPEAT for (int j = 0; j < KEY_FRAGMENTS; j++) {
        int first_key = block * FRAGMENT.z + j * FRAGMENT.y;
        FRAGMENT_SUM products[FRAGMENTS];
        [[unroll]] for (int i = 0; i < FRAGMENTS; i++) products[i] = FRAGMENT_SUM(0.0);
        [[unroll]] for (int slice = 0; slice < QUERY_SLICES; slice++) {
            ivec2 phase = ivec2(0, slice);
            SliceB keys = fill_k(item, first_key, phase, fetch_k(item, first_key, phase));
            [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
                multiply_add(queries[i][slice], keys, products[i]);
            }
        }
        [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
            stage(products[i], own_row + i * FRAGMENT.x, j);
        }
    }
}

// Also leaves in `factors` what the results so far shrink by, now that the maximum has grown.
SliceA weights_of(int item, int block, int i, int first_query, int own_row) {
    float values[VECTORS_A][LANES];
    float own_highest[VECTORS_A];
    [[unroll]] for (int v = 0; v < VECTORS_A; v++) {
        ivec2 slot = slot_A(v);
        int query = min(first_query + slot.x, QUERIES - 1);
        int vector = block * (FRAGMENT.z / LANES) + slot.y;
        values[v] = logits(item, query, vector, staged_vector(own_row + slot.x, slot.y));
        own_highest[v] = highest[i][v];
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            own_highest[v] = max(own_highest[v], values[v][lane]);
        }
    }
    HALF halves[VECTORS_A][LIMBS][LANES];
    [[unroll]] for (int v = 0; v < VECTORS_A; v++) {
        float new_highest = row_maximum(own_highest, v);
        float factor = exp(highest[i][v] - new_highest);
        if (slot_A(v).y == 0) factors[own_row + slot_A(v).x] = factor;
        highest[i][v] = new_highest;
        total[i][v] *= factor;
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            values[v][lane] = exp(values[v][lane] - new_highest);
            total[i][v] += values[v][lane];
        }
        split(values[v], halves[v]);
    }
    return slice_A(halves);
}

void attend_to(int item, int block, int first_query, int own_row) {
    stage_products(item, block, own_row);
    Fetched_v fetched[VALUE_FRAGMENTS];
    REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) {
        fetched[j] = fetch_v(item, j * FRAGMENT.y, ivec2(block, 0));
    }
    subgroupBarrier();
    SliceA weights[FRAGMENTS];
    [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
        weights[i] = weights_of(
            item, block, i, first_query + i * FRAGMENT.x, own_row + i * FRAGMENT.x);
    }
    subgroupBarrier();
    FRAGMENT_SUM shrink[FRAGMENTS];
    [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
        const int SAME_COLUMN = 0;
        coopMatLoad(shrink[i], factors, own_row + i * FRAGMENT.x, SAME_COLUMN,
                    gl_CooperativeMatrixLayoutColumnMajor);
    }
    REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) {
        SliceB values = fill_v(item, j * FRAGMENT.y, ivec2(block, 0), fetched[j]);
        [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
            results[i][j] = results[i][j] * shrink[i];
            multiply_add(weights[i], values, results[i][j]);
        }
    }
}

void join_key_warps(int item, int first_query, int row, int vector) {
    Words_store words = prefetch_store(item, first_query + row, vector);
    float overall = LOWEST, sum = 0.0, totals[LANES];
    [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] = 0.0;
    [[unroll]] for (int key_warp = 0; key_warp < KEY_WARPS; key_warp++) {
        overall = max(overall, statistics[key_warp * ROWS + row].x);
    }
    [[unroll]] for (int key_warp = 0; key_warp < KEY_WARPS; key_warp++) {
        vec2 own = statistics[key_warp * ROWS + row];
        float factor = exp(own.x - overall);
        float values[LANES] = staged_vector(key_warp * ROWS + row, vector);
        sum += own.y * factor;
        [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] += values[lane] * factor;
    }
{% if zero_if_blind %}
    sum = sum == 0.0 ? 1.0 : sum;
{% endif %}
    [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] /= sum;
    store(item, first_query + row, vector, totals, words);
}

{% if has_limit %}
shared int farthest;

// How many blocks hold keys that some query of the workgroup sees.
int visible_blocks(int item, int corner) {
    if (THREAD == 0) farthest = 1;
    barrier();
    for (int start = 0; start < ROWS; start += THREADS) {
        int query = min(corner + min(start + THREAD, ROWS - 1), QUERIES - 1);
        atomicMax(farthest, limit(item, query)[0]);
    }
    barrier();
    return min(quotient(farthest - 1, FRAGMENT.z) + 1, BLOCKS);
}

{% endif %}
void run() {
    int tiles = (QUERIES + ROWS - 1) / ROWS;
{% if has_limit %}
    // Under a causal mask the last queries take longest, so they start first.
    int item = remainder(GROUP, {{ size(items) }});
    int corner = (tiles - 1 - quotient(GROUP, {{ size(items) }})) * ROWS;
    int blocks = visible_blocks(item, corner);
{% else %}
    int item = quotient(GROUP, tiles);
    int corner = remainder(GROUP, tiles) * ROWS;
    int blocks = BLOCKS;
{% endif %}
    int own_row = int(gl_SubgroupID) * WARP_ROWS;
    int first_query = corner + remainder(own_row, ROWS);

    [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
        int first = first_query + i * FRAGMENT.x;
        [[unroll]] for (int slice = 0; slice < QUERY_SLICES; slice++) {
            ivec2 phase = ivec2(0, slice);
            queries[i][slice] = fill_q(item, first, phase, fetch_q(item, first, phase));
        }
        REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) results[i][j] = FRAGMENT_SUM(0.0);
        [[unroll]] for (int v = 0; v < VECTORS_A; v++) {
            highest[i][v] = LOWEST;  // and not minus infinity, from which nothing can be subtracted
            total[i][v] = 0.0;
        }
    }
    // All warps loop equally often, since lavapipe's subgroup barriers wait for the workgroup.
    [[dont_unroll]] for (int start = 0; start < blocks; start += KEY_WARPS) {
        attend_to(item, start + quotient(own_row, ROWS), first_query, own_row);
    }

    [[unroll]] for (int i = 0; i < FRAGMENTS; i++) {
        int row = own_row + i * FRAGMENT.x;
        REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) stage(results[i][j], row, j);
        [[unroll]] for (int v = 0; v < VECTORS_A; v++) {
            float sum = row_sum(total[i], v);
            if (slot_A(v).y == 0) statistics[row + slot_A(v).x] = vec2(highest[i][v], sum);
        }
    }
    barrier();
    for (int slot = THREAD; slot < ROWS * RESULT_VECTORS; slot += THREADS) {
        int row = quotient(slot, RESULT_VECTORS);
        join_key_warps(item, corner, row, remainder(slot, RESULT_VECTORS));
    }
}
