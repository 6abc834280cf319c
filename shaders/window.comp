// Each thread slides a window over a small block of pixels, for one vector of channels.
// It loads each line of the input once, and adds it to every pixel whose window covers it.
//
// Where pixels are too few to fill the device, WORKERS threads share a block, a line each.

const int LANES = {{ blocking.lanes }};
const ivec2 PIXELS = ivec2({{ blocking.width }}, {{ blocking.height }});
const ivec3 TAPS = ivec3{{ taps }};  // z counts through all further axes
const int LINE_STRIDE = {{ line_stride }};
const int LINES = (PIXELS.y - 1) * LINE_STRIDE + TAPS.y;
const int WORKERS = {{ blocking.workers }};
const int ITEMS = THREADS / WORKERS;
// The columns that a block reads, and which of them each tap of each pixel is.
const int COLUMNS[] = { {{ columns | join(", ") }} };
const int COLUMN_OF[PIXELS.x][TAPS.x] = {
{% for pixel in column_of %}
    { {{ pixel | join(", ") }} },
{% endfor %}
};
#define T {{ type }}
#define REPEAT [[{{ "unroll" if unroll else "dont_unroll" }}]]

{{ functions }}
T combine(T a, T b) { return {{ combine }}; }

T totals[PIXELS.y][PIXELS.x][LANES];

void add_line(int block, int vector, int plane, int line) {
    T values[COLUMNS.length()][LANES];
    [[unroll]] for (int i = 0; i < COLUMNS.length(); i++) {
        values[i] = load_input(block, vector, plane, line, COLUMNS[i]);
    }
    [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
        int tap_line = line - y * LINE_STRIDE;
        if (PIXELS.y > 1 && (tap_line < 0 || tap_line >= TAPS.y)) continue;
        [[unroll]] for (int tap = 0; tap < TAPS.x; tap++) {
{% if weighted %}
            T weights[LANES] = load_weight(vector, plane, tap_line, tap);
{% endif %}
            [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
                [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                    T term = values[COLUMN_OF[x][tap]][lane]{{ " * weights[lane]" if weighted }};
                    totals[y][x][lane] = combine(totals[y][x][lane], term);
                }
            }
        }
    }
}

{% if blocking.workers > 1 %}
shared T exchanged[WORKERS][PIXELS.x][LANES][ITEMS];

// Afterwards worker x has the total of pixel x, as its first.
void exchange(int worker, int item) {
    [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            exchanged[worker][x][lane][item] = totals[0][x][lane];
        }
    }
    barrier();
    if (worker >= PIXELS.x) return;
    [[unroll]] for (int lane = 0; lane < LANES; lane++) {
        T total = exchanged[0][worker][lane][item];
        [[unroll]] for (int other = 1; other < WORKERS; other++) {
            total = combine(total, exchanged[other][worker][lane][item]);
        }
        totals[0][0][lane] = total;
    }
}

{% endif %}
void run() {
    int worker = quotient(THREAD, ITEMS);
    int item = GROUP * ITEMS + remainder(THREAD, ITEMS);
    // Spare threads repeat the last item, since every thread must reach the barrier.
    int clamped = min(item, {{ size(count) }} - 1);
    // Neighbouring threads take a run of vectors, and then the same run of the next block.
    int run = {{ size(run) }};
    int block = remainder(quotient(clamped, run), {{ size(blocks) }});
    int vector = quotient(clamped, run * {{ size(blocks) }}) * run + remainder(clamped, run);
    if (WORKERS == 1 && item != clamped) return;

    Words_store words[PIXELS.y][PIXELS.x];
    [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
        [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
            words[y][x] = prefetch_store(
                block, vector, y, WORKERS > 1 ? min(worker, PIXELS.x - 1) : x);
            [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[y][x][lane] = {{ identity }};
        }
    }
    for (int plane = 0; plane < TAPS.z; plane++) {
        REPEAT for (int line = 0; line < LINES; line += WORKERS) {
            add_line(block, vector, plane, line + (WORKERS > 1 ? worker : 0));
        }
    }
{% if blocking.workers > 1 %}
    exchange(worker, remainder(THREAD, ITEMS));
    if (item == clamped && worker < PIXELS.x) {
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
