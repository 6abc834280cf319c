// Moments are a count, a mean and the sum of squared deviations from it. Merging them subtracts
// nothing but means (Chan, Golub and LeVeque), so a large mean costs no digits of the variance.
vec3 merge_moments(vec3 a, vec3 b) {
    float count = a.x + b.x;
    float gap = b.y - a.y;
    float shift = gap * (b.x / max(count, 1.0));
    return vec3(count, a.y + shift, a.z + b.z + (gap * a.x) * shift);
}

// Welford's update. Lanes that run across rows share one count, and so one division.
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
                float share = added / (before + 1.0);
                [[unroll]] for (int lane = first; lane < first + WIDTH; lane++) {
                    float gap = values[lane] - totals[lane].y;
                    totals[lane].x = before + added;
                    totals[lane].y += gap * share;
                    totals[lane].z += gap * (before * share) * gap;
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
    float means[WIDTH], variances[WIDTH], is_rounded[WIDTH];
    [[unroll]] for (int i = 0; i < WIDTH; i++) {
        means[i] = reduced0[i].y;
        variances[i] = reduced0[i].z / reduced0[i].x;
        is_rounded[i] = {{ 1.0 if reads_rounded else 0.0 }};
    }
    store_plane(row, 0, means);
    store_plane(row, 1, variances);
    store_plane(row, 2, is_rounded);
}
