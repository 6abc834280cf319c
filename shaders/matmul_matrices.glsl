// The product's teams as subgroups with cooperative matrices.
//
// Teams never wait for each other. In each step, one goes through a run of FRAGMENTS.z slices. It
// holds a few slices of both operands, and asks for another as soon as it has multiplied one.

{% include "fragments.glsl" %}
const int HELD = {{ tile.buffers }};
FRAGMENT_SUM sums[FRAGMENTS.x][FRAGMENTS.y];
Fetched_a fetched_a[HELD][FRAGMENTS.x];
Fetched_b fetched_b[HELD][FRAGMENTS.y];

// The first row of A and of B in a team's i-th fragments.
ivec2 first_rows(ivec2 corner, ivec3 team, int i) {
    return corner + (i * TEAMS.xy + team.xy) * FRAGMENT.xy;
}

void fetch_slice(int item, ivec2 corner, ivec3 team, int step, int phase) {
    ivec2 slice = ivec2(step * TEAMS.z + team.z, phase);
    int held = phase % HELD;
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        fetched_a[held][i] = fetch_a(item, first_rows(corner, team, i).x, slice);
    }
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        fetched_b[held][j] = fetch_b(item, first_rows(corner, team, j).y, slice);
    }
}

void multiply_slice(int item, ivec2 corner, ivec3 team, int step, int phase) {
    ivec2 slice = ivec2(step * TEAMS.z + team.z, phase);
    int held = phase % HELD;
    SliceB b[FRAGMENTS.y];
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        b[j] = fill_b(item, first_rows(corner, team, j).y, slice, fetched_b[held][j]);
    }
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        SliceA a = fill_a(item, first_rows(corner, team, i).x, slice, fetched_a[held][i]);
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) multiply_add(a, b[j], sums[i][j]);
    }
}

void multiply_run(int item, ivec2 corner, ivec3 team, int step, bool is_last) {
    [[unroll]] for (int phase = 0; phase < FRAGMENTS.z; phase++) {
        multiply_slice(item, corner, team, step, phase);
        int next = phase + HELD;
        if (is_last && next >= FRAGMENTS.z) continue;
        // Without the barriers, drivers move all loads to the top and run out of registers.
        subgroupBarrier();
        fetch_slice(item, corner, team, step + next / FRAGMENTS.z, next % FRAGMENTS.z);
        subgroupBarrier();
    }
}

void multiply_steps(int item, ivec2 corner, ivec3 team, int first, int end) {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = FRAGMENT_SUM(0.0);
    }
    [[unroll]] for (int phase = 0; phase < HELD; phase++) {
        fetch_slice(item, corner, team, first, phase);
    }
{% if refetches %}
    [[dont_unroll]] for (int step = first; step < end - 1; step++) {
        multiply_run(item, corner, team, step, false);
    }
{% endif %}
    multiply_run(item, corner, team, end - 1, true);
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
