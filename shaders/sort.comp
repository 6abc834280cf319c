// A bitonic network sorts each run of a workgroup: in shared memory, and by shuffles wherever both
// entries of a pair lie with one subgroup.

{% include "entries.glsl" %}

const int ENTRIES = {{ entries }};
const int GROUP_RUNS = ENTRIES / SPAN;
const int NEAR = min(SUBGROUP, SPAN);
const Entry PADDING = Entry(0xFFFFFFFFu);  // follows every real entry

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
    for (int pair = THREAD; pair < ENTRIES / 2; pair += THREADS) {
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
Entry ordered_with(Entry own, int distance, int mask) {
    Entry other = subgroupShuffleXor(own, mask);
    return precedes(other, own) == ((THREAD & distance) == 0) ? other : own;
}

// The steps of a merge from this distance down.
Entry merged_nearby(Entry own, int first_distance) {
    [[unroll]] for (int distance = NEAR / 2; distance > 0; distance /= 2) {
        if (distance <= first_distance) own = ordered_with(own, distance, distance);
    }
    return own;
}

{% endif %}
void run() {
    for (int i = THREAD; i < ENTRIES; i += THREADS) {
        int number = GROUP * GROUP_RUNS + quotient(i, SPAN);
        int row = quotient(number, RUNS);
        int position = remainder(number, RUNS) * SPAN + remainder(i, SPAN);
        Entry own = PADDING;
        if (row < ROWS && position < LENGTH) own = entry_at(row, position);
{% if subgroup %}
        [[unroll]] for (int sorted = 1; sorted < NEAR; sorted *= 2) {
            own = merged_nearby(ordered_with(own, sorted, 2 * sorted - 1), sorted / 2);
        }
{% endif %}
        entries[i] = own;
    }

    for (int sorted = NEAR; sorted < SPAN; sorted *= 2) {
        order_pairs(sorted, 2 * sorted - 1);  // mirrored, so that every run ascends
        for (int distance = sorted / 2; distance >= NEAR; distance /= 2) {
            order_pairs(distance, distance);
        }
{% if subgroup %}
        barrier();
        for (int i = THREAD; i < ENTRIES; i += THREADS) {
            entries[i] = merged_nearby(entries[i], NEAR / 2);
        }
{% endif %}
    }
    barrier();

    for (int i = THREAD; i < ENTRIES; i += THREADS) {
        int number = GROUP * GROUP_RUNS + quotient(i, SPAN);
        int row = quotient(number, RUNS), run = remainder(number, RUNS), rank = remainder(i, SPAN);
        if (row < ROWS && rank < entries_in(run)) store(row, run, rank, to_words(entries[i]));
    }
}
