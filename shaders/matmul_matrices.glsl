// The product's teams as subgroups with cooperative matrices.
//
// Teams never wait for each other. Each holds FRAGMENTS.z slices of both operands, and asks for
// the one a step later as soon as it has multiplied one.

{% include "fragments.glsl" %}
FRAGMENT_SUM sums[FRAGMENTS.x][FRAGMENTS.y];
Fetched_a fetched_a[FRAGMENTS.z][FRAGMENTS.x];
Fetched_b fetched_b[FRAGMENTS.z][FRAGMENTS.y];

// The first row of A and of B in a team's i-th fragments.
ivec2 first_rows(ivec2 corner, ivec3 team, int i) {
    return corner + (i * TEAMS.xy + team.xy) * FRAGMENT.xy;
}

int slice_of(ivec3 team, int step, int held) {
    return (step * TEAMS.z + team.z) * FRAGMENTS.z + held;
}

void fetch_slice(int item, ivec2 corner, ivec3 team, int step, int held) {
    int slice = slice_of(team, step, held);
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        fetched_a[held][i] = fetch_a(item, first_rows(corner, team, i).x, slice);
    }
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        fetched_b[held][j] = fetch_b(item, first_rows(corner, team, j).y, slice);
    }
}

void multiply_slice(int item, ivec2 corner, ivec3 team, int step, int held) {
    int slice = slice_of(team, step, held);
    SliceB b[FRAGMENTS.y];
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        b[j] = fill_b(item, first_rows(corner, team, j).y, slice, fetched_b[held][j]);
    }
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        SliceA a = fill_a(item, first_rows(corner, team, i).x, slice, fetched_a[held][i]);
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) multiply_add(a, b[j], sums[i][j]);
    }
}

void multiply_steps(int item, ivec2 corner, ivec3 team, int first, int end) {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = FRAGMENT_SUM(0.0);
    }
    [[unroll]] for (int held = 0; held < FRAGMENTS.z; held++) {
        fetch_slice(item, corner, team, first, held);
    }
{% if refetches %}
    [[dont_unroll]] for (int step = first; step < end - 1; step++) {
        [[unroll]] for (int held = 0; held < FRAGMENTS.z; held++) {
            multiply_slice(item, corner, team, step, held);
            // Without the barriers, drivers move all loads to the top and run out of registers.
            subgroupBarrier();
            fetch_slice(item, corner, team, step + 1, held);
            subgroupBarrier();
        }
    }
{% endif %}
    [[unroll]] for (int held = 0; held < FRAGMENTS.z; held++) {
        multiply_slice(item, corner, team, end - 1, held);
    }
}

void stage_sums(ivec3 team, int pass) {
    const int PER_PASS = FRAGMENTS.x / PASSES;
    [[unroll]] for (int i = 0; i < PER_PASS; i++) {
        int row = team.z * BAND_ROWS + (i * TEAMS.x + team.x) * FRAGMENT.x;
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            int start = row * RESULT_STRIDE + (j * TEAMS.y + team.y) * (FRAGMENT.y / 4);
            coopMatStore(sums[pass * PER_PASS + i][j], staged, start, RESULT_STRIDE,
                         gl_CooperativeMatrixLayoutRowMajor);
        }
    }
}
