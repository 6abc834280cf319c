// The product's warps as subgroups with cooperative matrices.
//
// Warps never wait for each other. In each step, one goes through a run of FRAGMENTS.z slices.
// If it prefetches, it asks for each slice a step before it multiplies it. If not, it needs fewer
// registers, and other warps work while it waits.
//
// The weights are A and the product's rows are B, so the sums are transposed. A thread's share of B
// is what a load of a row gives it. Its share of A mixes rows, and only weights can be stored so.

{% include "fragments.glsl" %}
{% set sides = {"a": "B", "b": "A"} %}
{% include "mma/direct_loads.glsl" %}
{% set sums_order = "ColumnMajor" %}
{% include "mma/matrix_sums.glsl" %}
const int SKEW = {{ tile.skew }};
#define EACH_PHASE [[unroll]] for (int phase = 0; phase < FRAGMENTS.z; phase++)

Fetched_a fetched_a[FRAGMENTS.z][FRAGMENTS.x];
Fetched_b fetched_b[FRAGMENTS.z][FRAGMENTS.y];

// The first row of A and of B in a warp's i-th fragments.
ivec2 first_rows(ivec2 corner, ivec3 warp, int i) {
    return corner + (i * WARPS.xy + warp.xy) * FRAGMENT.xy;
}

void fetch_slice(int item, ivec2 corner, ivec3 warp, int step, int phase) {
    ivec2 slice = ivec2(step * WARPS.z + warp.z, phase);
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        fetched_a[phase][i] = fetch_a(item, first_rows(corner, warp, i).x, slice);
    }
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        fetched_b[phase][j] = fetch_b(item, first_rows(corner, warp, j).y, slice);
    }
}

void multiply_slice(int item, ivec2 corner, ivec3 warp, int step, int phase) {
    ivec2 slice = ivec2(step * WARPS.z + warp.z, phase);
    SliceA b[FRAGMENTS.y];
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        b[j] = fill_b(item, first_rows(corner, warp, j).y, slice, fetched_b[phase][j]);
    }
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        SliceB a = fill_a(item, first_rows(corner, warp, i).x, slice, fetched_a[phase][i]);
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) multiply_add(b[j], a, sums[i][j]);
    }
}

// Warps that share rows or columns take each few steps in different orders. All then wait for
// memory in the first, each for other words, and find those of the next in the cache.
int skewed(ivec3 warp, int turn, int turns) {
    return (turn | (SKEW - 1)) < turns ? turn ^ ((warp.x + warp.y) & (SKEW - 1)) : turn;
}

void multiply_steps(int item, ivec2 corner, ivec3 warp, int first, int end) {
    clear_sums();
{% if tile.buffers and refetches %}
    EACH_PHASE fetch_slice(item, corner, warp, first, phase);
    [[dont_unroll]] for (int step = first; step < end - 1; step++) {
        EACH_PHASE {
            multiply_slice(item, corner, warp, step, phase);
            // Without the barriers, drivers move all loads to the top and run out of registers.
            subgroupBarrier();
            fetch_slice(item, corner, warp, step + 1, phase);
            subgroupBarrier();
        }
    }
    EACH_PHASE multiply_slice(item, corner, warp, end - 1, phase);
{% elif tile.buffers %}
    EACH_PHASE fetch_slice(item, corner, warp, first, phase);
    EACH_PHASE multiply_slice(item, corner, warp, first, phase);
{% else %}
    [[dont_unroll]] for (int turn = 0; turn < end - first; turn++) {
        int step = first + skewed(warp, turn, end - first);
        EACH_PHASE {
            fetch_slice(item, corner, warp, step, phase);
            multiply_slice(item, corner, warp, step, phase);
        }
    }
{% endif %}
}
