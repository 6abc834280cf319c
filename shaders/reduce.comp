// Workers share the columns of a row, and exchange their totals at the end of each stage.
// Later stages and the store see the finished ones as `reduced0`, `reduced1` and so on.

const int LANES = {{ lanes }};
const int WIDTH = {{ width }};  // the results in a thread: 1 if its lanes run along the row
const int GROUP_ROWS = {{ tile.rows }};
const int WORKERS = {{ tile.workers }};
const int SPLITS = {{ tile.splits }};
const int BATCH = {{ batch }};
// Neighbouring threads read neighbouring memory.
const int WORKER_STRIDE = {{ 1 if along_row else tile.rows }};
const int ROW_STRIDE = {{ tile.workers if along_row else 1 }};
// How many of a row's workers are in one subgroup.
const int NEIGHBOURS = clamp(SUBGROUP / WORKER_STRIDE, 1, WORKERS);
#define ROWS {{ size(rows) }}
#define COLUMNS {{ size(columns) }}
#define EACH_BATCH {{ "[[dont_unroll]]" if stays_rolled }}

{% for stage in stages %}
{{ stage.type }} reduced{{ loop.index0 }}[WIDTH];
{% endfor %}

{{ functions }}
{% if of_moments %}
{% include "reduce_moments.glsl" %}
{% endif %}
{% for stage in stages %}
{% set n = loop.index0 %}
{% set T = stage.type %}
{{ T }} combine{{ n }}({{ T }} a, {{ T }} b) { return {{ stage.combine }}; }

shared {{ T }} exchanged{{ n }}[WIDTH][WORKERS > NEIGHBOURS ? THREADS / NEIGHBOURS : 1];

void exchange{{ n }}(int local_row, int worker) {
{% if subgroup %}
    [[unroll]] for (int distance = 1; distance < NEIGHBOURS; distance *= 2) {
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            {{ T }} other = subgroupShuffleXor(reduced{{ n }}[i], distance * WORKER_STRIDE);
            reduced{{ n }}[i] = combine{{ n }}(reduced{{ n }}[i], other);
        }
    }
{% endif %}
    if (WORKERS == NEIGHBOURS) return;
    if (worker % NEIGHBOURS == 0) {
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            exchanged{{ n }}[i][worker / NEIGHBOURS * GROUP_ROWS + local_row] = reduced{{ n }}[i];
        }
    }
    barrier();
{# Lavapipe 22 loses the result if barriers follow a long loop that only some threads ran. #}
{% if loop.last and not stores_rows and not (split_k and software) %}
    if (worker != 0) return;
{% endif %}
    [[unroll]] for (int i = 0; i < WIDTH; i++) reduced{{ n }}[i] = exchanged{{ n }}[i][local_row];
    for (int other = 1; other < WORKERS / NEIGHBOURS; other++) {
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            {{ T }} part = exchanged{{ n }}[i][other * GROUP_ROWS + local_row];
            reduced{{ n }}[i] = combine{{ n }}(reduced{{ n }}[i], part);
        }
    }
}

{% if not of_moments %}
void accumulate{{ n }}(int row, int first_column) {
    {{ T }} totals[LANES];
    [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] = {{ stage.identity }};
    EACH_BATCH for (int start = 0; start < COLUMNS; start += BATCH * WORKERS * SPLITS) {
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            int column = start + i * WORKERS * SPLITS + first_column;
            {{ T }} values[LANES] = load{{ n }}(row, min(column, COLUMNS - 1));
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                {{ T }} value = column < COLUMNS ? values[lane] : {{ stage.identity }};
                totals[lane] = combine{{ n }}(totals[lane], value);
            }
        }
    }
    [[unroll]] for (int lane = WIDTH; lane < LANES; lane++) {
        totals[0] = combine{{ n }}(totals[0], totals[lane]);
    }
    [[unroll]] for (int i = 0; i < WIDTH; i++) reduced{{ n }}[i] = totals[i];
}

{% endif %}
{% endfor %}
{% if split_k %}
#define PARTIAL {{ stages[0].type }}
{% include "split_k.glsl" %}

// Returns whether this workgroup now has the total of all that share its rows.
bool join_splits(int row_group, int split, int local_row, int worker) {
    int first = (row_group * SPLITS * GROUP_ROWS + local_row) * WIDTH;
    if (worker == 0) {
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            partials[first + split * GROUP_ROWS * WIDTH + i] = reduced0[i];
        }
    }
    if (!arrives_last(row_group, SPLITS)) return false;
    [[unroll]] for (int i = 0; i < WIDTH; i++) reduced0[i] = {{ stages[0].identity }};
    // All threads loop equally often: lavapipe 22 loses those that skip a loop before a barrier.
    for (int start = 0; start < SPLITS; start += WORKERS) {
        int other = min(start + worker, SPLITS - 1);
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            PARTIAL part = partials[first + other * GROUP_ROWS * WIDTH + i];
            if (start + worker < SPLITS) reduced0[i] = combine0(reduced0[i], part);
        }
    }
    exchange0(local_row, worker);
    return true;
}

{% endif %}
void run() {
    int worker = remainder(quotient(THREAD, WORKER_STRIDE), WORKERS);
    int local_row = remainder(quotient(THREAD, ROW_STRIDE), GROUP_ROWS);
    int row_group = quotient(GROUP, SPLITS);
    int split = remainder(GROUP, SPLITS);
    int row = row_group * GROUP_ROWS + local_row;

    // Threads past the last row repeat it, since every thread must reach the barriers.
{% for stage in stages %}
    accumulate{{ loop.index0 }}(min(row, ROWS - 1), split * WORKERS + worker);
    exchange{{ loop.index0 }}(local_row, worker);
{% endfor %}
{% if split_k %}
    if (!join_splits(row_group, split, local_row, worker)) return;
{% endif %}
    if (row >= ROWS) return;
{% if checks_rows %}
    if (worker == 0) {
        // The mean over neighbouring channels, as trained networks have a few nearly flat ones.
        float errors[WIDTH] = row_errors(row), total = 0.0;
        [[unroll]] for (int i = 0; i < WIDTH; i++) total += errors[i];
        report_magnified(total > WIDTH);
    }
{% endif %}
{% if stores_rows %}
    EACH_BATCH for (int start = 0; start < COLUMNS; start += BATCH * WORKERS) {
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            int column = start + i * WORKERS + worker;
            if (column < COLUMNS) store(row, column);
        }
    }
{% else %}
    if (worker == 0) store(row);
{% endif %}
}
