// Depthwise convolution and pooling: a thread has one vector of channels of a block of pixels.
// Where pixels are too few to fill the device, WORKERS threads share a block, a line each.

const int WORKERS = {{ blocking.workers }};
const int ITEMS = THREADS / WORKERS;
#define T {{ type }}

{{ functions }}
{% include "sliding.glsl" %}

{% if blocking.workers > 1 %}
shared T exchanged[WORKERS][PIXELS.x][CHANNELS][ITEMS];

// Afterwards worker x has the total of pixel x, as its first.
void exchange(int worker, int item) {
    [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
        [[unroll]] for (int lane = 0; lane < CHANNELS; lane++) {
            exchanged[worker][x][lane][item] = totals[0][x][lane];
        }
    }
    barrier();
    if (worker >= PIXELS.x) return;
    [[unroll]] for (int lane = 0; lane < CHANNELS; lane++) {
        T total = exchanged[0][worker][lane][item];
        [[unroll]] for (int other = 1; other < WORKERS; other++) {
            total = combine(total, exchanged[other][worker][lane][item]);
        }
        totals[0][0][lane] = total;
    }
}

{% endif %}
// Finds a thread's block and vector, and returns whether they are its own. Spare threads repeat
// others, since every thread must reach the barriers.
bool find_item(int item, out int block, out int vector) {
{% if regions %}
    // A workgroup that sums its results has one run of vectors, of some blocks of one image.
    const int RUN = {{ regions.channels }} / CHANNELS;
    int runs = {{ size(regions.grid[2]) }}, regions = {{ size(regions.grid[1]) }};
    int blocks = {{ size(image_blocks) }}, region = quotient(GROUP, runs);
    ivec2 own = ivec2(
        remainder(region, regions) * (ITEMS / RUN) + quotient(item, RUN),
        remainder(GROUP, runs) * RUN + remainder(item, RUN));
    ivec2 clamped = min(own, ivec2(blocks, {{ size(vectors) }}) - 1);
    block = quotient(region, regions) * blocks + clamped.x;
    vector = clamped.y;
{% else %}
    // Neighbouring threads take a run of vectors, and then the same run of the next block.
    int own = GROUP * ITEMS + item, clamped = min(own, {{ size(count) }} - 1);
    int run = {{ size(run) }};
    block = remainder(quotient(clamped, run), {{ size(blocks) }});
    vector = quotient(clamped, run * {{ size(blocks) }}) * run + remainder(clamped, run);
{% endif %}
    return own == clamped;
}

void run() {
    int worker = quotient(THREAD, ITEMS), block, vector;
    bool is_own = find_item(remainder(THREAD, ITEMS), block, vector);
    if (WORKERS == 1 && !is_own) return;

    Words_store words[PIXELS.y][PIXELS.x];
    [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
        [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
            words[y][x] = prefetch_store(
                block, vector, y, WORKERS > 1 ? min(worker, PIXELS.x - 1) : x);
        }
    }
    slide(block, vector, WORKERS > 1 ? worker : 0, WORKERS);
{% if blocking.workers > 1 %}
    exchange(worker, remainder(THREAD, ITEMS));
    if (is_own && worker < PIXELS.x) {
        store(block, vector, 0, worker, totals[0][0], words[0][0]);
    }
{% else %}
    [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
        [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
            store(block, vector, y, x, totals[y][x], words[y][x]);
        }
    }
{% endif %}
}
