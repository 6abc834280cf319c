// The product after a patch's window, for a workgroup that has all channels of its pixels.
//
// The window's results take the place of its input in shared memory, a row for each pixel. A job
// is one fragment of the product over a share of K, and the warps take the jobs in turn.

const int REGION_PIXELS = REGION.x * REGION.y * PIXELS.y;
const ivec3 JOBS = ivec3({{ projection.jobs | join(", ") }});  // along pixels, outputs and K
const int JOB_ROUNDS = {{ projection.rounds }};
const int JOB_STEPS = {{ projection.steps }};
const int PROJECTED_VECTORS = {{ projected_vectors }};
const int PROJECTED_ROUNDS = (REGION_PIXELS * PROJECTED_VECTORS + THREADS - 1) / THREADS;
const int PROJECTED_STRIDE = {{ projection.stride }};
const int PROJECTED_START = JOBS.x * FRAGMENT.x * RESULT_STRIDE;
#define EACH_JOB [[unroll]] for (int round = 0; round < JOB_ROUNDS; round++)
#define EACH_JOB_STEP [[unroll]] for (int step = 0; step < JOB_STEPS; step++)

{% set operands = projection_operands %}
{% set sides = {"projection": "A"} %}
{% include "mma/direct_loads.glsl" %}
Fetched_projection fetched_projection[JOB_ROUNDS][JOB_STEPS];
Words_store projected_words[PROJECTED_ROUNDS];

// Its first pixel, its first output and its share of K, which lies past the end for a spare warp.
ivec3 own_job(int round) {
    int job = round * (THREADS / WARP) + quotient(THREAD, WARP);
    return ivec3(
        remainder(job, JOBS.x) * FRAGMENT.x,
        remainder(quotient(job, JOBS.x), JOBS.y) * FRAGMENT.y,
        quotient(job, JOBS.x * JOBS.y));
}

ivec2 job_slice(ivec3 job, int step) { return ivec2(job.z * JOB_STEPS + step, 0); }

// The pixel and the vector of outputs that a thread finishes.
ivec2 projected_slot(int round) {
    int slot = min(round * THREADS + THREAD, REGION_PIXELS * PROJECTED_VECTORS - 1);
    return ivec2(quotient(slot, PROJECTED_VECTORS), remainder(slot, PROJECTED_VECTORS));
}

void prefetch_projection(int item) {
    EACH_JOB {
        ivec3 job = own_job(round);
        if (job.z >= JOBS.z) break;
        EACH_JOB_STEP {
            fetched_projection[round][step] = fetch_projection(0, job.y, job_slice(job, step));
        }
    }
    [[unroll]] for (int round = 0; round < PROJECTED_ROUNDS; round++) {
        ivec2 slot = projected_slot(round);
        projected_words[round] = prefetch_store(item, slot.x, slot.y);
    }
}

SliceB staged_pixels(int first_pixel, int slice) {
    HALF halves[VECTORS_B][LIMBS][LANES];
    [[unroll]] for (int v = 0; v < VECTORS_B; v++) {
        ivec2 slot = slot_B(v) + ivec2(first_pixel, slice * (FRAGMENT.z / LANES));
        // Later rows hold the window's input, whose padding may be infinite and cause a redo.
        if (REGION_PIXELS % FRAGMENT.x != 0) slot.x = min(slot.x, REGION_PIXELS - 1);
        float values[LANES];
        [[unroll]] for (int lane = 0; lane < LANES; lane += 4) {
            int quad = (slot.y * LANES + lane) / 4;
            uvec4 words = quad < QUADS_ACROSS ? staged[slot.x * RESULT_STRIDE + quad] : uvec4(0);
            [[unroll]] for (int i = 0; i < 4; i++) values[lane + i] = uintBitsToFloat(words[i]);
        }
        split(values, halves[v]);
    }
    return slice_B(halves);
}

int projected_index(int share, int pixel) {
    return PROJECTED_START + (share * JOBS.x * FRAGMENT.x + pixel) * PROJECTED_STRIDE;
}

void project(int item) {
    EACH_JOB {
        ivec3 job = own_job(round);
        if (job.z >= JOBS.z) break;
        FRAGMENT_SUM sum = FRAGMENT_SUM(0);
        EACH_JOB_STEP {
            ivec2 slice = job_slice(job, step);
            SliceA weights = fill_projection(0, job.y, slice, fetched_projection[round][step]);
            multiply_add(weights, staged_pixels(job.x, slice.x), sum);
        }
        stage_sum(sum, projected_index(job.z, job.x) + job.y / 4, PROJECTED_STRIDE);
    }
    barrier();
    [[{{ unroll_on_gpu }}]] for (int round = 0; round < PROJECTED_ROUNDS; round++) {
        if (round * THREADS + THREAD >= REGION_PIXELS * PROJECTED_VECTORS) break;
        ivec2 slot = projected_slot(round);
        T totals[LANES];
        [[unroll]] for (int share = 0; share < JOBS.z; share++) {
            int start = projected_index(share, slot.x) + slot.y * (LANES / 4);
            [[unroll]] for (int quad = 0; quad < LANES / 4; quad++) {
                add_partial(totals, share, quad, staged[start + quad]);
            }
        }
        store(item, slot.x, slot.y, totals, projected_words[round]);
    }
}
