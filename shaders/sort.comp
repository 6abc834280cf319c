// A bitonic network sorts each run of a workgroup in shared memory.

{% include "entries.glsl" %}

const int ENTRIES = {{ entries }};
const int GROUP_RUNS = ENTRIES / SPAN;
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

void run() {
    for (int i = THREAD; i < ENTRIES; i += THREADS) {
        int number = GROUP * GROUP_RUNS + quotient(i, SPAN);
        int row = quotient(number, RUNS);
        int position = remainder(number, RUNS) * SPAN + remainder(i, SPAN);
        entries[i] = PADDING;
        if (row < ROWS && position < LENGTH) entries[i] = entry_at(row, position);
    }

    for (int sorted = 1; sorted < SPAN; sorted *= 2) {
        order_pairs(sorted, 2 * sorted - 1);  // mirrored, so that every run ascends
        for (int distance = sorted / 2; distance > 0; distance /= 2) {
            order_pairs(distance, distance);
        }
    }
    barrier();

    for (int i = THREAD; i < ENTRIES; i += THREADS) {
        int number = GROUP * GROUP_RUNS + quotient(i, SPAN);
        int row = quotient(number, RUNS), run = remainder(number, RUNS), rank = remainder(i, SPAN);
        if (row < ROWS && rank < entries_in(run)) store(row, run, rank, to_words(entries[i]));
    }
}
