// Each thread slides a window over a few neighbouring pixels, for one vector of channels.
// It loads each input once and adds it to every pixel whose window covers it.

const int LANES = {{ lanes }};
const int PIXELS = {{ pixels }};
const int TAP_ROWS = {{ tap_rows }};
const int TAPS = {{ taps }};
const int STRIDE = {{ stride }};
const int DILATION = {{ dilation }};
#define T {{ type }}

{{ functions }}
T combine(T a, T b) { return {{ combine }}; }

T totals[PIXELS][LANES];
T weights[TAPS][LANES];

void add_column(int column, T values[LANES]) {
    [[unroll]] for (int pixel = 0; pixel < PIXELS; pixel++) {
        int offset = column - pixel * STRIDE;
        int tap = offset / DILATION;
        if (offset < 0 || tap * DILATION != offset || tap >= TAPS) continue;
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            T term = values[lane]{{ " * weights[tap][lane]" if weighted }};
            totals[pixel][lane] = combine(totals[pixel][lane], term);
        }
    }
}

void run() {
    int thread = GROUP * THREADS + THREAD;
    if (thread >= {{ size(count) }}) return;
    int block = quotient(thread, {{ size(vectors) }});
    int vector = remainder(thread, {{ size(vectors) }});

    [[unroll]] for (int pixel = 0; pixel < PIXELS; pixel++) {
        [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[pixel][lane] = {{ identity }};
    }
    [[{{ "unroll" if unroll else "dont_unroll" }}]] for (int tap_row = 0; tap_row < TAP_ROWS; tap_row++) {
{% if weighted %}
        [[unroll]] for (int tap = 0; tap < TAPS; tap++) {
            weights[tap] = load_weight(vector, tap_row, tap);
        }
{% endif %}
{% for column in columns %}
        add_column({{ column }}, load_input(block, vector, tap_row, {{ column }}));
{% endfor %}
    }
    [[unroll]] for (int pixel = 0; pixel < PIXELS; pixel++) store(block, vector, pixel, totals[pixel]);
}
