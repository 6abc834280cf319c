// The workers of a row go along it together, each with a vector of neighbouring elements.
// They exchange their vectors' totals in steps of doubling distance.

const int LANES = {{ lanes }};
const int WORKERS = {{ workers }};
const int GROUP_ROWS = THREADS / WORKERS;
// Neighbouring threads read neighbouring memory.
const int WORKER_STRIDE = {{ "1" if along_row else "GROUP_ROWS" }};
const int ROW_STRIDE = {{ "WORKERS" if along_row else "1" }};
#define ROWS {{ size(rows) }}
#define COLUMNS {{ size(columns) }}
#define T {{ type }}

{{ functions }}
{% if not has_groups %}
int[LANES] load_groups(int row, int column) {
    return int[]({{ ([0] * lanes) | join(", ") }});
}
{% endif %}

// A total that ends at some element, and that element's group.
struct Total {
    T value;
    int group;
};
const int NO_GROUP = -1;

Total combine(Total earlier, Total later) {
    T both = combine_lanes(T[](earlier.value), T[](later.value))[0];
    return Total(earlier.group == later.group ? both : later.value, later.group);
}

// Steps use the two halves in turn, so that each needs only one barrier.
shared Total exchanged[2][THREADS / SUBGROUP];
int side = 0;

// Adds the earlier workers' totals to `before`, and turns `own` into that of all workers.
{% if subgroup %}
Total shuffled(Total own, int distance) {
    uint source = uint(max(int(gl_SubgroupInvocationID) - distance, 0));
    return Total(subgroupShuffle(own.value, source), subgroupShuffle(own.group, source));
}

void exchange(int worker, inout Total before, inout Total own) {
    int member = remainder(worker, SUBGROUP), team = quotient(worker, SUBGROUP);
    [[unroll]] for (int distance = 1; distance < SUBGROUP; distance *= 2) {
        Total earlier = shuffled(own, distance);
        if (member >= distance) own = combine(earlier, own);
    }
    Total neighbours = shuffled(own, 1);
    if (member == SUBGROUP - 1) exchanged[side][gl_SubgroupID] = own;
    barrier();
    int first = int(gl_SubgroupID) - team;
    own = exchanged[side][first];
    for (int other = 1; other < WORKERS / SUBGROUP; other++) {
        if (other == team) before = combine(before, own);
        own = combine(own, exchanged[side][first + other]);
    }
    if (member > 0) before = combine(before, neighbours);
    side ^= 1;
}
{% else %}
void exchange(int worker, inout Total before, inout Total own) {
    [[unroll]] for (int distance = 1; distance < WORKERS; distance *= 2) {
        exchanged[side][THREAD] = own;
        barrier();
        if (worker >= distance) {
            own = combine(exchanged[side][THREAD - distance * WORKER_STRIDE], own);
        }
        side ^= 1;
    }
    exchanged[side][THREAD] = own;
    barrier();
    if (worker > 0) before = combine(before, exchanged[side][THREAD - WORKER_STRIDE]);
    own = exchanged[side][THREAD + (WORKERS - 1 - worker) * WORKER_STRIDE];
    side ^= 1;
}
{% endif %}

void run() {
    int worker = remainder(quotient(THREAD, WORKER_STRIDE), WORKERS);
    int row = GROUP * GROUP_ROWS + remainder(quotient(THREAD, ROW_STRIDE), GROUP_ROWS);
    Total carried = Total(T(0), NO_GROUP);

    for (int start = 0; start < COLUMNS; start += WORKERS) {
        // Threads past the end repeat the last vector, since all must reach the barriers.
        int column = start + worker;
        T values[LANES] = load_values(min(row, ROWS - 1), min(column, COLUMNS - 1));
        int groups[LANES] = load_groups(min(row, ROWS - 1), min(column, COLUMNS - 1));
        Total totals[LANES];
        totals[0] = Total(values[0], groups[0]);
        [[unroll]] for (int lane = 1; lane < LANES; lane++) {
            totals[lane] = combine(totals[lane - 1], Total(values[lane], groups[lane]));
        }

        Total before = carried, own = totals[LANES - 1];
        if (WORKERS > 1) exchange(worker, before, own);
        carried = combine(carried, own);

        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            values[lane] = combine(before, totals[lane]).value;
        }
        if (row < ROWS && column < COLUMNS) store(row, column, values);
    }
}
