// Small sums that each workgroup works out for itself, level by level through shared memory.
// Neighbours in a subgroup share the columns of a row.

#define REPEAT [[{{ "dont_unroll" if capabilities.software else "unroll" }}]]

{% for level in levels %}
{% set n = loop.index0 %}
// The row and the column of a thread's terms. Either may lie past the end.
ivec2 term_place{{ n }}(int round, int step) {
    const int WORKERS = {{ level.workers }};
    return ivec2(
        round * (THREADS / WORKERS) + quotient(THREAD, WORKERS),
        step * WORKERS + remainder(THREAD, WORKERS));
}

ivec2 nearest_term{{ n }}(int round, int step) {
    return min(term_place{{ n }}(round, step), ivec2({{ level.rows - 1 }}, {{ level.columns - 1 }}));
}

{% if level.prefetches %}
Words_terms{{ n }} term_words{{ n }}[{{ level.rounds }}][{{ level.steps }}];
Words_keep{{ n }} keep_words{{ n }}[{{ level.rounds }}];

{% endif %}
void add_level{{ n }}() {
    const int LANES = {{ level.lanes }}, WIDTH = {{ level.width }};
{# Unrolled, a long level's loads would all start at once, and spill. #}
{% set is_long = not level.prefetches and level.rounds * level.steps > core.held_vectors %}
{% set repeat = "[[dont_unroll]]" if is_long else "REPEAT" %}
    {{ repeat }} for (int round = 0; round < {{ level.rounds }}; round++) {
        float totals[LANES], sums[WIDTH];
        [[unroll]] for (int lane = 0; lane < LANES; lane++) totals[lane] = 0.0;
        {{ repeat }} for (int step = 0; step < {{ level.steps }}; step++) {
            ivec2 place = nearest_term{{ n }}(round, step);
            float values[LANES] =
                terms{{ n }}(place.x, place.y{{ ", term_words%d[round][step]" % n if level.prefetches }});
            bool exists = term_place{{ n }}(round, step).y < {{ level.columns }};
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                totals[lane] += exists ? values[lane] : 0.0;
            }
        }
        [[unroll]] for (int lane = WIDTH; lane < LANES; lane++) totals[0] += totals[lane];
        [[unroll]] for (int i = 0; i < WIDTH; i++) {
            sums[i] = totals[i];
{% if level.workers > 1 %}
            [[unroll]] for (int distance = 1; distance < {{ level.workers }}; distance *= 2) {
                sums[i] += subgroupShuffleXor(sums[i], distance);
            }
{% endif %}
        }
        ivec2 first = term_place{{ n }}(round, 0);
        if (first.y == 0 && first.x < {{ level.rows }}) {
            keep{{ n }}(first.x, sums{{ ", keep_words%d[round]" % n if level.prefetches }});
        }
    }
}

{% endfor %}
// No driver moves a load above a barrier, so each level would otherwise wait for its weights.
void prefetch_small_sums() {
{% for level in levels %}
{% set n = loop.index0 %}
{% if level.prefetches %}
    REPEAT for (int round = 0; round < {{ level.rounds }}; round++) {
        REPEAT for (int step = 0; step < {{ level.steps }}; step++) {
            ivec2 place = nearest_term{{ n }}(round, step);
            term_words{{ n }}[round][step] = prefetch_terms{{ n }}(place.x, place.y);
        }
        keep_words{{ n }}[round] = prefetch_keep{{ n }}(nearest_term{{ n }}(round, 0).x);
    }
{% endif %}
{% endfor %}
}

void add_small_sums() {
{% for level in levels %}
{% if not loop.first %}
    barrier();
{% endif %}
    add_level{{ loop.index0 }}();
{% endfor %}
}
