// A workgroup advances some units of some items of the batch, in one direction.
// The workers of a unit share its row of each gate's weights.
{% set steps, directions, batch, vectors, units = node.shape %}

const int LANES = {{ lanes }};
const int UNITS = {{ units }};
const int COLUMNS = (UNITS + LANES - 1) / LANES;
const int VECTORS = {{ vectors }};
const int PHASES = {{ node.phases | length }};
const int MAX_GATES = {{ node.phases | map(attribute="gates") | map("length") | max }};
const int WORKERS = {{ sharing.workers }};
const int GROUP_UNITS = {{ sharing.units }};
const int GROUP_ITEMS = {{ sharing.items }};
const int SLICES = (UNITS + GROUP_UNITS - 1) / GROUP_UNITS;
const int TURN_STAGES = {{ sharing.stages }};
#define STEPS {{ size(steps) }}
#define DIRECTIONS {{ size(directions) }}
#define BATCH {{ size(batch) }}
#define T {{ type }}
#define T4 {{ "dvec4" if type == "double" else "vec4" }}

layout(binding = {{ binding }}) coherent buffer History { T history[]; };

{{ functions }}
shared T4 source[GROUP_ITEMS][COLUMNS];
shared T parts[GROUP_ITEMS][MAX_GATES][THREADS];

int direction, first_item, first_unit;

// The state after a step, or before the first if that is -1.
T state_at(int step, int item, int vector, int unit) {
    if (step < 0) return load_initial(direction, item, vector, unit)[0];
    return history[address_of(step, direction, item, vector, unit)[0]];
}

void stage_source(int step, int vector) {
    for (int i = THREAD; i < GROUP_ITEMS * COLUMNS; i += THREADS) {
        int local_item = quotient(i, COLUMNS), column = remainder(i, COLUMNS);
        int item = min(first_item + local_item, BATCH - 1);
        T4 values = T4(0);
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            int unit = column * LANES + lane;
            if (unit < UNITS) values[lane] = state_at(step, item, vector, unit);
        }
        source[local_item][column] = values;
    }
}

{% for phase in node.phases %}
{% set gates = phase.gates | length %}
{# The vectors that earlier phases of this step have replaced. #}
{% set fresh = node.phases[:loop.index0] | map(attribute="targets") | sum(start=()) %}
void multiply{{ loop.index0 }}(int unit, int worker) {
    const int GATES = {{ gates }}, FIRST_GATE = {{ phase.gates.start }};
    T sums[GROUP_ITEMS][GATES];
    [[unroll]] for (int i = 0; i < GROUP_ITEMS * GATES; i++) sums[i / GATES][i % GATES] = T(0);
    for (int start = 0; start < COLUMNS; start += WORKERS) {
        int column = start + worker;
        if (COLUMNS % WORKERS != 0 && column >= COLUMNS) break;
        [[unroll]] for (int gate = 0; gate < GATES; gate++) {
            T row[LANES] = load_weights(direction, FIRST_GATE + gate, unit, column);
            [[unroll]] for (int i = 0; i < GROUP_ITEMS; i++) {
                T4 values = source[i][column];
                [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                    sums[i][gate] = fma(row[lane], values[lane], sums[i][gate]);
                }
            }
        }
    }
    [[unroll]] for (int i = 0; i < GROUP_ITEMS * GATES; i++) {
        parts[i / GATES][i % GATES][THREAD] = sums[i / GATES][i % GATES];
    }
}

void finish{{ loop.index0 }}(int step, int local_item, int unit, int first_part) {
    const int GATES = {{ gates }};
    int item = first_item + local_item;
    T state[VECTORS][1], products[GATES][1];
{% for vector in range(vectors) %}
    state[{{ vector }}][0] = state_at(
        step{{ " - 1" if vector not in fresh }}, item, {{ vector }}, unit);
{% endfor %}
    [[unroll]] for (int gate = 0; gate < GATES; gate++) products[gate][0] = T(0);
    for (int worker = 0; worker < WORKERS; worker++) {
        // Neighbouring units start at different workers, which lie in different banks.
        int part = first_part + remainder(worker + unit, WORKERS);
        [[unroll]] for (int gate = 0; gate < GATES; gate++) {
            products[gate][0] += parts[local_item][gate][part];
        }
    }
{% for target in phase.targets %}
    T new{{ target }} = update{{ target }}(step, direction, item, unit, products, state)[0];
{% endfor %}
{% for target in phase.targets %}
    history[address_of(step, direction, item, {{ target }}, unit)[0]] = new{{ target }};
{% endfor %}
}

void phase{{ loop.index0 }}(int step) {
    const int PASS_UNITS = THREADS / WORKERS;
    stage_source(step{{ " - 1" if phase.source not in fresh }}, {{ phase.source }});
    for (int start = 0; start < GROUP_UNITS; start += PASS_UNITS) {
        barrier();
        int own_unit = first_unit + start + quotient(THREAD, WORKERS);
        multiply{{ loop.index0 }}(min(own_unit, UNITS - 1), remainder(THREAD, WORKERS));
        barrier();
        for (int i = THREAD; i < GROUP_ITEMS * PASS_UNITS; i += THREADS) {
            int local_item = quotient(i, PASS_UNITS), local_unit = remainder(i, PASS_UNITS);
            int unit = first_unit + start + local_unit;
            if (unit < UNITS && first_item + local_item < BATCH) {
                finish{{ loop.index0 }}(step, local_item, unit, local_unit * WORKERS);
            }
        }
    }
}

{% endfor %}
void run() {
    int sequence = quotient(GROUP, SLICES);
    first_unit = remainder(GROUP, SLICES) * GROUP_UNITS;
    direction = remainder(sequence, DIRECTIONS);
    first_item = quotient(sequence, DIRECTIONS) * GROUP_ITEMS;

    int end = min((turn + 1) * TURN_STAGES, STEPS * PHASES);
    for (int stage = turn * TURN_STAGES; stage < end; stage++) {
{% for phase in node.phases %}
        if (remainder(stage, PHASES) == {{ loop.index0 }}) {
            phase{{ loop.index0 }}(quotient(stage, PHASES));
        }
{% endfor %}
        groupMemoryBarrier();
        barrier();
    }
}
