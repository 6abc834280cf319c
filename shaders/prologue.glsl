// Small sums that each workgroup works out for itself in shared memory, which is quicker than
// waiting for a dispatch of their own. Neighbours in a subgroup share the columns of a row.

#define REPEAT [[{{ unroll_on_gpu }}]]

{% for level in prologue %}
{% set n = loop.index0 %}
void prologue{{ n }}() {
    const int LANES = {{ level.lanes }}, WIDTH = {{ level.width }};
    const int SUMS = {{ level.rows }}, TERMS = {{ level.columns }};
    const int WORKERS = min({{ level.workers }}, SUBGROUP);
    int worker = remainder(THREAD, WORKERS);
    REPEAT for (int first = 0; first < SUMS; first += THREADS / WORKERS) {
        int row = first + quotient(THREAD, WORKERS), own_row = min(row, SUMS - 1);
        float totals[LANES], sums[WIDTH];
        [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] = 0.0;
        REPEAT for (int start = 0; start < TERMS; start += WORKERS) {
            float values[LANES] = terms{{ n }}(own_row, min(start + worker, TERMS - 1));
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                totals[lane] += start + worker < TERMS ? values[lane] : 0.0;
            }
        }
        [[unroll]] for (int lane = WIDTH; lane < LANES; lane++) totals[0] += totals[lane];
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            sums[i] = totals[i];
{% if subgroup %}
            [[unroll]] for (int distance = 1; distance < WORKERS; distance *= 2) {
                sums[i] += subgroupShuffleXor(sums[i], distance);
            }
{% endif %}
        }
        if (worker == 0 && row < SUMS) keep{{ n }}(row, sums);
    }
    barrier();
}

{% endfor %}
