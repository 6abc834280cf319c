// A bitonic network sorts each run of a workgroup: in shared memory, and by shuffles wherever both
// entries of a pair lie with one subgroup.

{% include "entries.glsl" %}

const int ENTRIES = {{ entries }};
const int GROUP_RUNS = ENTRIES / SPAN;
const int OWN = ENTRIES / THREADS;
const int NEAR = min(SUBGROUP, SPAN);
const Entry PADDING = Entry(0xFFFFFFFFu);  // follows every real entry
#define REPEAT [[{{ unroll_on_gpu }}]]

{{ functions }}
shared Entry entries[ENTRIES];

Entry entry_at(int row, int position) {
{% if runs.words == 2 %}
    return Entry(position, load_key(row, position)[0]);
{% else %}
    return Entry(position, to_bits_uint64(load_key(row, position)[0]), 0);
{% endif %}
}

// Orders pairs whose places differ by the bits of `mask`, of which `distance` is the highest.
void order_pairs(int distance, int mask) {
    barrier();
    REPEAT for (int start = 0; start < ENTRIES / 2; start += THREADS) {
        int pair = start + THREAD;
        int low = 2 * pair - (pair & (distance - 1));
        int high = low ^ mask;
        Entry first = entries[low], second = entries[high];
        if (precedes(second, first)) {
            entries[low] = second;
            entries[high] = first;
        }
    }
}

{% if subgroup %}
// Each thread's places are THREADS apart.
Entry own[OWN];

void order_neighbours(int distance, int mask) {
    [[unroll]] for (int i = 0; i < OWN; i++) {
        Entry other = subgroupShuffleXor(own[i], mask);
        own[i] = precedes(other, own[i]) == ((THREAD & distance) == 0) ? other : own[i];
    }
}

// The steps within a subgroup, of the merges of runs from one length to another.
void merge_nearby(int shortest, int longest) {
    barrier();
    [[unroll]] for (int i = 0; i < OWN; i++) own[i] = entries[i * THREADS + THREAD];
    [[unroll]] for (int sorted = shortest; sorted <= longest; sorted *= 2) {
        [[unroll]] for (int distance = NEAR / 2; distance > 0; distance /= 2) {
            if (distance == sorted) order_neighbours(distance, 2 * sorted - 1);
            if (distance < sorted) order_neighbours(distance, distance);
        }
    }
    [[unroll]] for (int i = 0; i < OWN; i++) entries[i * THREADS + THREAD] = own[i];
}
{% else %}
void merge_nearby(int shortest, int longest) {}
{% endif %}

void run() {
    REPEAT for (int start = 0; start < ENTRIES; start += THREADS) {
        int i = start + THREAD, number = GROUP * GROUP_RUNS + quotient(i, SPAN);
        int row = quotient(number, RUNS);
        int position = remainder(number, RUNS) * SPAN + remainder(i, SPAN);
        Entry entry = entry_at(min(row, ROWS - 1), min(position, LENGTH - 1));
        entries[i] = row < ROWS && position < LENGTH ? entry : PADDING;
    }

    merge_nearby(1, NEAR / 2);
    for (int sorted = NEAR; sorted < SPAN; sorted *= 2) {
        order_pairs(sorted, 2 * sorted - 1);  // mirrored, so that every run ascends
        for (int distance = sorted / 2; distance >= NEAR; distance /= 2) {
            order_pairs(distance, distance);
        }
        merge_nearby(NEAR, NEAR);
    }
    barrier();

    REPEAT for (int start = 0; start < ENTRIES; start += THREADS) {
        int i = start + THREAD, number = GROUP * GROUP_RUNS + quotient(i, SPAN);
        int row = quotient(number, RUNS), run = remainder(number, RUNS), rank = remainder(i, SPAN);
        if (row < ROWS && rank < entries_in(run)) store(row, run, rank, to_words(entries[i]));
    }
}
