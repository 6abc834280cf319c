// A workgroup advances some units of some items of the batch, in one direction.
//
// The workers of a unit share its row of each gate's weights. Worker i then finishes that unit of
// item i, whose state it keeps. Within an iteration, stages wait for nothing but shared memory.
{% set steps, directions, batch, vectors, units = node.shape %}

const int LANES = {{ lanes }};
const int UNITS = {{ units }};
const int COLUMNS = (UNITS + LANES - 1) / LANES;
const int VECTORS = {{ vectors }};
const int GATES = {{ node.inputs[1].shape[1] }};
const int PHASES = {{ node.phases | length }};
const int SOURCE_OF[PHASES] = { {{ node.phases | map(attribute="source") | join(", ") }} };
const int REPLACED_IN[VECTORS] = { {{ replaced_in | join(", ") }} };

const int WORKERS = {{ tile.workers }};
const int GROUP_UNITS = {{ tile.units }};
const int GROUP_ITEMS = {{ tile.items }};
const int SLICES = (UNITS + GROUP_UNITS - 1) / GROUP_UNITS;
const int OWN_COLUMNS = (COLUMNS + WORKERS - 1) / WORKERS;
const int HELD_COLUMNS = {{ held }};
const int SOURCE_LENGTH = WORKERS * OWN_COLUMNS * LANES;
const int ITERATION_STAGES = {{ iteration_stages }};
#define STEPS {{ size(steps) }}
#define DIRECTIONS {{ size(directions) }}
#define BATCH {{ size(batch) }}
#define T {{ type }}
#define REPEAT [[{{ unroll_on_gpu }}]]

layout(binding = {{ binding }}) restrict buffer History { T history[]; };

{{ functions }}
shared T source[GROUP_ITEMS * SOURCE_LENGTH];
shared T parts[GROUP_ITEMS][GATES][THREADS];

// Spare threads repeat the last unit or item, since every thread must reach the barriers.
int direction, first_item, worker, item, unit;
bool finishes;
T held[HELD_COLUMNS][GATES][LANES];
T state[VECTORS][1];
{% for vector in range(vectors) %}
Words_update{{ vector }} words{{ vector }};
{% endfor %}

// Which step last wrote a vector before a stage, or -1.
int last_step(int stage, int vector) {
    return quotient(stage, PHASES) - int(REPLACED_IN[vector] >= remainder(stage, PHASES));
}

T state_at(bool is_initial, int step, int item, int vector, int unit) {
    if (is_initial) return load_initial(direction, item, vector, unit)[0];
    return history[address_of(step, direction, item, vector, unit)[0]];
}

void fill_source(bool is_initial, int step, int vector) {
    const int LENGTH = GROUP_ITEMS * SOURCE_LENGTH;
    REPEAT for (int start = 0; start < LENGTH; start += THREADS) {
        int place = start + THREAD, other_unit = remainder(place, SOURCE_LENGTH);
        int other_item = min(first_item + quotient(place, SOURCE_LENGTH), BATCH - 1);
        T value = state_at(is_initial, step, other_item, vector, min(other_unit, UNITS - 1));
        if (place < LENGTH) source[place] = other_unit < UNITS ? value : T(0);
    }
}

void begin_iteration(int stage) {
    [[unroll]] for (int own = 0; own < HELD_COLUMNS; own++) {
        [[unroll]] for (int gate = 0; gate < GATES; gate++) {
            held[own][gate] = load_weights(direction, gate, unit, own * WORKERS + worker);
        }
    }
{% for vector in range(vectors) %}
    words{{ vector }} = prefetch_update{{ vector }}(quotient(stage, PHASES), direction, item, unit);
{% endfor %}
    [[unroll]] for (int vector = 0; vector < VECTORS; vector++) {
        int step = last_step(stage, vector);
        state[vector][0] = state_at(step < 0, step, item, vector, unit);
    }
    // The branch is outside the loop, so that its loads overlap.
    int vector = SOURCE_OF[remainder(stage, PHASES)], step = last_step(stage, vector);
    if (step < 0) fill_source(true, step, vector);
    else fill_source(false, step, vector);
}

T sums[GROUP_ITEMS][GATES];

void add_products(int gate, int column, T row[LANES]) {
    [[unroll]] for (int i = 0; i < GROUP_ITEMS; i++) {
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            T value = source[i * SOURCE_LENGTH + column * LANES + lane];
            sums[i][gate] = fma(row[lane], value, sums[i][gate]);
        }
    }
}

void multiply(int first_gate, int end_gate) {
    [[unroll]] for (int i = 0; i < GROUP_ITEMS * GATES; i++) sums[i / GATES][i % GATES] = T(0);
    [[unroll]] for (int own = 0; own < HELD_COLUMNS; own++) {
        [[unroll]] for (int gate = 0; gate < GATES; gate++) {
            if (gate < first_gate || gate >= end_gate) continue;
            add_products(gate, own * WORKERS + worker, held[own][gate]);
        }
    }
    REPEAT for (int own = HELD_COLUMNS; own < OWN_COLUMNS; own++) {
        int column = own * WORKERS + worker;
        [[unroll]] for (int gate = 0; gate < GATES; gate++) {
            if (gate < first_gate || gate >= end_gate) continue;
            add_products(gate, column, load_weights(direction, gate, unit, column));
        }
    }
    [[unroll]] for (int i = 0; i < GROUP_ITEMS * GATES; i++) {
        parts[i / GATES][i % GATES][THREAD] = sums[i / GATES][i % GATES];
    }
}

T product_of(int gate) {
    T total = T(0);
    REPEAT for (int other = 0; other < WORKERS; other++) {
        total += parts[worker][gate][other * GROUP_UNITS + remainder(THREAD, GROUP_UNITS)];
    }
    return total;
}

{% for phase in node.phases %}
void phase{{ loop.index0 }}(int step) {
    const int FIRST_GATE = {{ phase.gates.start }}, COUNT = {{ phase.gates | length }};
    barrier();
    multiply(FIRST_GATE, FIRST_GATE + COUNT);
    barrier();
    if (!finishes) return;
    T products[COUNT][1];
    [[unroll]] for (int i = 0; i < COUNT; i++) products[i][0] = product_of(FIRST_GATE + i);
{% for v in phase.targets %}
    T new{{ v }} = update{{ v }}(step, direction, item, unit, products, state, words{{ v }})[0];
{% endfor %}
{% for v in phase.targets %}
    history[address_of(step, direction, item, {{ v }}, unit)[0]] = state[{{ v }}][0] = new{{ v }};
{% endfor %}
    if (ITERATION_STAGES == 1) return;
    source[worker * SOURCE_LENGTH + unit] = state[SOURCE_OF[{{ loop.index }} % PHASES]][0];
{% for v in phase.targets %}
    words{{ v }} = prefetch_update{{ v }}(min(step + 1, STEPS - 1), direction, item, unit);
{% endfor %}
}

{% endfor %}
void run() {
    int sequence = quotient(GROUP, SLICES);
    direction = remainder(sequence, DIRECTIONS);
    first_item = quotient(sequence, DIRECTIONS) * GROUP_ITEMS;
    worker = quotient(THREAD, GROUP_UNITS);
    item = first_item + worker;
    unit = remainder(GROUP, SLICES) * GROUP_UNITS + remainder(THREAD, GROUP_UNITS);
    finishes = worker < GROUP_ITEMS && item < BATCH && unit < UNITS;
    item = min(finishes ? item : first_item, BATCH - 1);
    unit = min(unit, UNITS - 1);

    begin_iteration(iteration * ITERATION_STAGES);
    int end = min((iteration + 1) * ITERATION_STAGES, STEPS * PHASES);
    [[dont_unroll]] for (int stage = iteration * ITERATION_STAGES; stage < end; stage++) {
{% for phase in node.phases %}
        if (remainder(stage, PHASES) == {{ loop.index0 }}) {
            phase{{ loop.index0 }}(quotient(stage, PHASES));
        }
{% endfor %}
    }
}
