// A warp's totals, as cooperative matrices.

FRAGMENT_SUM sums[FRAGMENTS.x][FRAGMENTS.y];

void clear_sums() {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = FRAGMENT_SUM(0);
    }
}

void stage_sum(FRAGMENT_SUM sum, int start, int stride) {
{% if assumes_finite %}
    [[unroll]] for (int e = 0; e < sum.length(); e++) op_expect_finite(sum[e]);
{% endif %}
    coopMatStore(sum, staged, start, stride,
                 gl_CooperativeMatrixLayout{{ sums_order | default("RowMajor") }});
}

void stage_sums(ivec3 warp, int pass) {
    const int PER_PASS = FRAGMENTS.x / PASSES;
    [[unroll]] for (int i = 0; i < PER_PASS; i++) {
        int row = warp.z * BAND_ROWS + (i * WARPS.x + warp.x) * FRAGMENT.x;
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            int start = row * RESULT_STRIDE + (j * WARPS.y + warp.y) * (FRAGMENT.y / 4);
            stage_sum(sums[pass * PER_PASS + i][j], start, RESULT_STRIDE);
        }
    }
}
