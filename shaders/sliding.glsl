// A thread slides a window over a small block of pixels, for one vector of channels.
// It loads each line of the input once, and adds it to every pixel whose window covers it.

const int CHANNELS = {{ blocking.lanes }};
const ivec2 PIXELS = ivec2({{ blocking.width }}, {{ blocking.height }});
const ivec3 TAPS = ivec3{{ taps }};  // z counts through all further axes
const int LINE_STRIDE = {{ size(line_stride) }};
const int LINES = (PIXELS.y - 1) * LINE_STRIDE + TAPS.y;
// The columns that a block reads, and which of them each tap of each pixel is.
const int OFFSETS[] = { {{ offsets | join(", ") }} };
const int OFFSET_OF[PIXELS.x][TAPS.x] = {
{% for pixel in offset_of %}
    { {{ pixel | join(", ") }} },
{% endfor %}
};
#define EACH_LINE [[{{ "unroll" if unroll_lines else "dont_unroll" }}]]

T combine(T a, T b) { return {{ combine }}; }

T totals[PIXELS.y][PIXELS.x][CHANNELS];

void add_line(int block, int vector, int plane, int line) {
    T values[OFFSETS.length()][CHANNELS];
    [[unroll]] for (int i = 0; i < OFFSETS.length(); i++) {
        values[i] = load_input(block, vector, plane, line, OFFSETS[i]);
    }
    [[unroll]] for (int y = 0; y < PIXELS.y; y++) {
        int tap_line = line - y * LINE_STRIDE;
        if (PIXELS.y > 1 && (tap_line < 0 || tap_line >= TAPS.y)) continue;
        [[unroll]] for (int tap = 0; tap < TAPS.x; tap++) {
{% if weighted %}
            T weights[CHANNELS] = load_weight(vector, plane, tap_line, tap);
{% endif %}
            [[unroll]] for (int x = 0; x < PIXELS.x; x++) {
                [[unroll]] for (int lane = 0; lane < CHANNELS; lane++) {
                    T term = values[OFFSET_OF[x][tap]][lane]{{ " * weights[lane]" if weighted }};
                    totals[y][x][lane] = combine(totals[y][x][lane], term);
                }
            }
        }
    }
}

// Fills `totals` from every `stride`-th line of the window.
void slide(int block, int vector, int first_line, int stride) {
    [[unroll]] for (int i = 0; i < PIXELS.y * PIXELS.x; i++) {
        [[unroll]] for (int lane = 0; lane < CHANNELS; lane++) {
            totals[i / PIXELS.x][i % PIXELS.x][lane] = {{ identity }};
        }
    }
    for (int plane = 0; plane < TAPS.z; plane++) {
        EACH_LINE for (int line = 0; line < LINES; line += stride) {
            add_line(block, vector, plane, first_line + line);
        }
    }
}
