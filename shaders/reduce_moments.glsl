// The moments of each row, in a pass of their own.
{% include "moments.glsl" %}
// Lanes that run across rows share one count, and so one division.
void accumulate0(int row, int first_column) {
    vec3 totals[LANES];
    [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] = vec3(0);
    for (int start = 0; start < COLUMNS; start += BATCH * WORKERS * SPLITS) {
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            int column = start + i * WORKERS * SPLITS + first_column;
            float values[LANES] = load_values(row, min(column, COLUMNS - 1));
            float exists[LANES] = load_ones(row, min(column, COLUMNS - 1));
            [[unroll]] for (int first = 0; first < LANES; first += WIDTH) {
                float before = totals[first].x;
                float added = column < COLUMNS ? exists[first] : 0.0;
                [[unroll]] for (int lane = first; lane < first + WIDTH; lane++) {
                    totals[lane] = with_value(totals[lane], before, added, values[lane]);
                }
            }
        }
    }
    [[unroll]] for (int lane = WIDTH; lane < LANES; lane++) {
        totals[0] = merge_moments(totals[0], totals[lane]);
    }
    [[unroll]] for (int i = 0; i < WIDTH; i++) reduced0[i] = totals[i];
}

void store(int row) {
    [[unroll]] for (int word = 0; word < 3; word++) {
        float words[WIDTH];
        [[unroll]] for (int i = 0; i < WIDTH; i++) words[i] = reduced0[i][word];
        store_word(row, word, words);
    }
}
