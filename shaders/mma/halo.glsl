// A convolution's warps as subgroups with cooperative matrices. An item is a rectangle of pixels.
//
// In each step the workgroup moves some channels of the rectangle and its halo to shared memory. A
// warp then goes through their taps, with weights that it has asked for a few slices ahead.
//
// As in `mma/fragments.glsl`, the weights are A and the pixels are B.

{% include "fragments.glsl" %}
{% set sides = {"b": "A"} %}
{% include "mma/direct_loads.glsl" %}
{% set sums_order = "ColumnMajor" %}
{% include "mma/matrix_sums.glsl" %}

// Along y and x.
#define IMAGE ivec2({{ size(height) }}, {{ size(width) }})
const ivec2 KERNEL = ivec2{{ kernel }};
const ivec2 DILATIONS = ivec2{{ dilations }};
const ivec2 RECTANGLE = ivec2({{ tile.height }}, {{ tile.width }});
const ivec2 HALO = ivec2{{ tile.halo }};

const int BUFFERS = {{ tile.buffers }};
const bool FETCHES_AHEAD = {{ tile.prefetches | lower }};
const int AHEAD = {{ tile.ahead }};
const int PHASES = FRAGMENTS.z;
const int TAPS = KERNEL.x * KERNEL.y;
const int BLOCK_VECTORS = {{ engine.block }} / LANES;
const int SLICE_VECTORS = FRAGMENT.z / LANES;
const int WARP_BLOCKS = {{ engine.channels }} / {{ engine.block }};
const int HALO_PIXELS = HALO.x * HALO.y;
const int PLANE = {{ tile.halo_vectors }};  // of one limb: blocks of channels, pixels, vectors
const int LOADS = (PLANE + THREADS - 1) / THREADS;
#define EACH_LIMB [[unroll]] for (int limb = 0; limb < LIMBS; limb++)

// The image, and the first pixel in it.
ivec3 rectangle_of(int item) {
    ivec2 count = (IMAGE + RECTANGLE - 1) / RECTANGLE;
    int line = quotient(item, count.y);
    ivec2 number = ivec2(remainder(line, count.x), remainder(item, count.y));
    return ivec3(quotient(line, count.x), number * RECTANGLE);
}

ivec2 in_rectangle(int row) {
    return ivec2(quotient(row, RECTANGLE.y), remainder(row, RECTANGLE.y));
}

Words_store_pixel prefetch_store(int item, int row, int vector) {
    ivec3 first = rectangle_of(item);
    ivec2 pixel = min(first.yz + in_rectangle(row), IMAGE - 1);
    return prefetch_store_pixel(first.x, pixel.x, pixel.y, vector);
}
#define Words_store Words_store_pixel

void store(int item, int row, int vector, float totals[LANES], Words_store words) {
    ivec3 first = rectangle_of(item);
    ivec2 pixel = first.yz + in_rectangle(row);
    if (row < RECTANGLE.x * RECTANGLE.y && all(lessThan(pixel, IMAGE))) {
        store_pixel(first.x, pixel.x, pixel.y, vector, totals, words);
    }
}

Words_load_pixel fetched_pixels[LOADS];

// The y, x, block and vector that a thread moves. Past the padded image it repeats the last pixel.
ivec4 halo_slot(ivec2 first, int step, int i) {
    int slot = quotient(i * THREADS + THREAD, BLOCK_VECTORS);
    if ((i + 1) * THREADS > PLANE) slot = min(slot, PLANE / BLOCK_VECTORS - 1);
    int block = WARPS.z * WARP_BLOCKS == 1 ? 0 : quotient(slot, HALO_PIXELS);
    int pixel = slot - block * HALO_PIXELS;
    ivec2 place = first + ivec2(quotient(pixel, HALO.y), remainder(pixel, HALO.y));
    return ivec4(min(place, IMAGE - 1 + HALO - RECTANGLE), step * WARPS.z * WARP_BLOCKS + block,
                 remainder(THREAD, BLOCK_VECTORS));
}

void fetch_halo(ivec3 first, int step) {
    [[{{ unroll_on_gpu }}]] for (int i = 0; i < LOADS; i++) {
        ivec4 slot = halo_slot(first.yz, step, i);
        fetched_pixels[i] = prefetch_load_pixel(first.x, slot.x, slot.y, slot.z, slot.w);
    }
}

void stage_halo(ivec3 first, int step, int start) {
    [[{{ unroll_on_gpu }}]] for (int i = 0; i < LOADS; i++) {
        ivec4 slot = halo_slot(first.yz, step, i);
        Words_load_pixel fetched = fetched_pixels[i];
        if (!FETCHES_AHEAD) fetched = prefetch_load_pixel(first.x, slot.x, slot.y, slot.z, slot.w);
        uvec4 words[LIMBS] = limb_words(
            load_pixel(first.x, slot.x, slot.y, slot.z, slot.w, fetched));
        if ((i + 1) * THREADS <= PLANE || i * THREADS + THREAD < PLANE) {
            EACH_LIMB staged[start + limb * PLANE + i * THREADS + THREAD] = words[limb];
        }
    }
}

// Where the first tap of a thread's vector lies, in the warp's i-th fragment of pixels.
int first_tap(ivec3 warp, int i, int v) {
    int fixed_row = i * WARPS.x * FRAGMENT.x + SHARE_B[v].x;
    int own_row = warp.x * FRAGMENT.x + slot_B(0).x;
    // Where rows cannot carry into the next line, all of a thread's places differ by constants.
    const bool IS_ALIGNED =
        RECTANGLE.y % (WARPS.x * FRAGMENT.x) == 0 || FRAGMENT.x % RECTANGLE.y == 0;
    ivec2 pixel = IS_ALIGNED ? in_rectangle(fixed_row) + in_rectangle(own_row)
                             : in_rectangle(fixed_row + own_row);
    if (TILE.x % RECTANGLE.y != 0) pixel.x = min(pixel.x, RECTANGLE.x - 1);
    return (warp.z * WARP_BLOCKS * HALO_PIXELS + pixel.x * HALO.y + pixel.y) * BLOCK_VECTORS;
}

// The weights have all taps of one block of channels in a row.
int tap_offset(int phase, int vector) {
    int position = phase * SLICE_VECTORS;
    int run = position / BLOCK_VECTORS + (WARP_BLOCKS == 1 ? 0 : quotient(vector, BLOCK_VECTORS));
    int tap = remainder(run, TAPS);
    ivec2 shift = ivec2(quotient(tap, KERNEL.y), remainder(tap, KERNEL.y)) * DILATIONS;
    int pixel = quotient(run, TAPS) * HALO_PIXELS + shift.x * HALO.y + shift.y;
    return pixel * BLOCK_VECTORS + position % BLOCK_VECTORS + remainder(vector, BLOCK_VECTORS);
}

SliceB staged_pixels(ivec3 warp, int start, int i, int phase) {
    HALF halves[VECTORS_B][LIMBS][LANES];
    [[unroll]] for (int v = 0; v < VECTORS_B; v++) EACH_LIMB {
        int index = start + limb * PLANE + first_tap(warp, i, v) + tap_offset(phase, slot_B(v).y);
        uvec4 words = staged[index];
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            halves[v][limb][lane] = element(words, lane);
        }
    }
    return slice_B(halves);
}

Fetched_b fetched_weights[AHEAD][FRAGMENTS.y];

int first_output(ivec2 corner, ivec3 warp, int j) {
    return corner.y + (j * WARPS.y + warp.y) * FRAGMENT.y;
}

void fetch_weights(ivec2 corner, ivec3 warp, int step, int phase) {
    ivec2 slice = ivec2(step * WARPS.z + warp.z, phase);
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        fetched_weights[phase % AHEAD][j] = fetch_b(0, first_output(corner, warp, j), slice);
    }
}

void multiply_slice(ivec2 corner, ivec3 warp, int start, int step, int phase) {
    ivec2 slice = ivec2(step * WARPS.z + warp.z, phase);
    SliceA weights[FRAGMENTS.y];
    [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
        Fetched_b fetched = fetched_weights[phase % AHEAD][j];
        weights[j] = fill_b(0, first_output(corner, warp, j), slice, fetched);
    }
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        SliceB pixels = staged_pixels(warp, start, i, phase);
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            multiply_add(weights[j], pixels, sums[i][j]);
        }
    }
}

// Multiplies a slice, and asks for the next that takes its registers.
void advance(ivec2 corner, ivec3 warp, int start, int step, int end, int phase) {
    multiply_slice(corner, warp, start, step, phase);
    // Without barriers around them, drivers move loads to the top and run out of registers.
    subgroupBarrier();
    if (phase + AHEAD < PHASES) {
        fetch_weights(corner, warp, step, phase + AHEAD);
    } else {
        fetch_weights(corner, warp, min(step + 1, end - 1), phase % AHEAD);
    }
    subgroupBarrier();
}

void multiply_steps(int item, ivec2 corner, ivec3 warp, int first, int end) {
    ivec3 rectangle = rectangle_of(item);
    clear_sums();
    if (FETCHES_AHEAD) fetch_halo(rectangle, first);
    [[unroll]] for (int i = 0; i < AHEAD; i++) fetch_weights(corner, warp, first, i);
    [[dont_unroll]] for (int step = first; step < end; step++) {
        int start = remainder(step, BUFFERS) * LIMBS * PLANE;
        stage_halo(rectangle, step, start);
        barrier();
        if (FETCHES_AHEAD && step + 1 < end) fetch_halo(rectangle, step + 1);
{% if unroll_on_gpu == "unroll" %}
        // Written out, as drivers refuse to unroll so much code.
{% for phase in range(tile.fragments[2]) %}
        advance(corner, warp, start, step, end, {{ phase }});
{% endfor %}
{% else %}
        for (int phase = 0; phase < PHASES; phase++) advance(corner, warp, start, step, end, phase);
{% endif %}
        if (BUFFERS == 1) barrier();
    }
    if (BUFFERS > 1) barrier();
}
