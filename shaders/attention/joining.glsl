// The results leave through shared memory, where those of the key warps are joined. A pass takes
// one fragment of each warp's queries, and a chunk of their width.

const int CHUNKS = {{ tile.chunks }};
const int CHUNK_FRAGMENTS = VALUE_FRAGMENTS / CHUNKS;
const int CHUNK_VECTORS = WIDTH / CHUNKS / LANES;
const int RESULT_STRIDE = {{ shared.result_stride }};
const int PASS_ROWS = QUERY_WARPS * FRAGMENT.x;
shared vec2 statistics[KEY_WARPS * ROWS];  // each row's maximum and sum

void stage_results(int i, int chunk) {
    int start = int(gl_SubgroupID) * FRAGMENT.x * RESULT_STRIDE;
    REPEAT for (int j = 0; j < CHUNK_FRAGMENTS; j++) {
        coopMatStore(results[i][chunk * CHUNK_FRAGMENTS + j], staged, start + j * (FRAGMENT.y / 4),
                     RESULT_STRIDE, BY_ROWS);
    }
}

void join_key_warps(int item, int corner, int i, int chunk, int slot) {
    int pass_row = quotient(slot, CHUNK_VECTORS), pass_vector = remainder(slot, CHUNK_VECTORS);
    int row = (quotient(pass_row, FRAGMENT.x) * (FRAGMENTS - 1) + i) * FRAGMENT.x + pass_row;
    int vector = (PART * CHUNKS + chunk) * CHUNK_VECTORS + pass_vector;
    Words_store words = prefetch_store(item, corner + row, vector);
    float overall = LOWEST, sum = 0.0, totals[LANES];
    EACH_LANE totals[lane] = 0.0;
    [[unroll]] for (int key_warp = 0; key_warp < KEY_WARPS; key_warp++) {
        overall = max(overall, statistics[key_warp * ROWS + row].x);
    }
    [[unroll]] for (int key_warp = 0; key_warp < KEY_WARPS; key_warp++) {
        vec2 own = statistics[key_warp * ROWS + row];
        float factor = KEY_WARPS == 1 ? 1.0 : shrinkage(own.x, overall);
        int start = (key_warp * PASS_ROWS + pass_row) * RESULT_STRIDE + pass_vector * (LANES / 4);
        float values[LANES] = staged_floats(start);
        sum += own.y * factor;
        EACH_LANE totals[lane] += values[lane] * factor;
    }
{% if zero_if_blind %}
    sum = sum == 0.0 ? 1.0 : sum;
{% endif %}
{% if not rounding %}
    EACH_LANE totals[lane] /= sum;
{% endif %}
    store(item, corner + row, vector, totals, words);
}

void finish(int item, int corner) {
    EACH_FRAGMENT EACH_VECTOR {
        vec2 own = vec2(highest[i][v], row_sum(total[i], v));
        if (slot_A(v).y == 0) statistics[warp_row(i) + slot_A(v).x] = own;
    }
    // Only the staging is unrolled, which keeps the code short.
    [[dont_unroll]] for (int pass = 0; pass < FRAGMENTS * CHUNKS; pass++) {
        barrier();
        [[unroll]] for (int own = 0; own < FRAGMENTS * CHUNKS; own++) {
            if (own == pass) stage_results(own / CHUNKS, own % CHUNKS);
        }
        barrier();
        for (int slot = THREAD; slot < PASS_ROWS * CHUNK_VECTORS; slot += THREADS) {
            join_key_warps(item, corner, quotient(pass, CHUNKS), remainder(pass, CHUNKS), slot);
        }
    }
}
