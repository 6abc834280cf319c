// Each thread moves one entry. Its new rank is how many precede it in the runs that merge.

{% include "entries.glsl" %}

const int WAYS = {{ ways }};

{{ functions }}
void run() {
    int slot = GROUP * THREADS + THREAD;
    int number = quotient(slot, KEPT), rank = remainder(slot, KEPT);
    int row = quotient(number, RUNS), run = remainder(number, RUNS);
    if (row >= ROWS || rank >= entries_in(run)) return;
    Entry own = from_words(load_entry(row, run, rank));
    int merged_run = quotient(run, WAYS);

    // A binary search in each run. They go in step, so that their loads overlap.
    int preceding[WAYS];
    [[unroll]] for (int way = 0; way < WAYS; way++) preceding[way] = 0;
    for (int leap = 1 << findMSB(KEPT); leap > 0; leap /= 2) {
        [[unroll]] for (int way = 0; way < WAYS; way++) {
            int other_run = merged_run * WAYS + way;
            int probe = preceding[way] + leap - 1;
            bool exists = probe < entries_in(other_run);
            Entry other = from_words(load_entry(row, exists ? other_run : run, exists ? probe : 0));
            if (exists && precedes(other, own)) preceding[way] += leap;
        }
    }

    int merged_rank = 0;
    [[unroll]] for (int way = 0; way < WAYS; way++) merged_rank += preceding[way];
    if (merged_rank < {{ size(merged.kept) }}) store(row, merged_run, merged_rank, to_words(own));
}
