// Moves a step of both operands to shared memory: `fetch` asks for it, and `stage` later stores it.
// The engine says which row and vector each thread moves, and multiplies what is there.

{% for name in operands %}
Words_load_{{ name }} fetched_{{ name }}[LOADS_{{ name }}];

void fetch_{{ name }}(int item, ivec2 corner, int step) {
    [[unroll]] for (int i = 0; i < LOADS_{{ name }}; i++) {
        ivec2 slot = slot_{{ name }}(i), along = phase_and_vector(slot.y);
        fetched_{{ name }}[i] = prefetch_load_{{ name }}(
            item, row_{{ name }}(corner, slot), step, along.x, along.y, 0);
    }
}

void stage_{{ name }}(int item, ivec2 corner, int step, int start) {
    [[unroll]] for (int i = 0; i < LOADS_{{ name }}; i++) {
        ivec2 slot = slot_{{ name }}(i), along = phase_and_vector(slot.y);
        uvec4 words = as_words(load_{{ name }}(
            item, row_{{ name }}(corner, slot), step, along.x, along.y, 0, fetched_{{ name }}[i]));
        if (SLOTS_{{ name }} % THREADS == 0 || i * THREADS + THREAD < SLOTS_{{ name }}) {
            int place = start + slot.x * OPERAND_STRIDE + slot.y * {{ engine.operand_parts }};
            staged[place] = words;
{% if engine.operand_parts > 1 %}
            staged[place + 1] = words.zwxy;
{% endif %}
        }
    }
}

{% endfor %}
const bool FETCHES_BEFORE_BARRIER = {{ (not engine.matrix_type) | lower }};

void multiply_steps(int item, ivec2 corner, ivec3 warp, int first, int end) {
    clear_sums();
    fetch_a(item, corner, first);
    fetch_b(item, corner, first);
    [[dont_unroll]] for (int step = first; step < end; step++) {
        int a_start = remainder(step - first, BUFFERS) * (TILE.x + TILE.y) * OPERAND_STRIDE;
        int b_start = a_start + TILE.x * OPERAND_STRIDE;
        stage_a(item, corner, step, a_start);
        stage_b(item, corner, step, b_start);
        if (!FETCHES_BEFORE_BARRIER) barrier();
{% if refetches %}
        // At the end the last slice is fetched again: a branch would keep drivers from moving
        // the address arithmetic out of the loop.
        fetch_a(item, corner, min(step + 1, end - 1));
        fetch_b(item, corner, min(step + 1, end - 1));
{% endif %}
        if (FETCHES_BEFORE_BARRIER) barrier();
        multiply(warp, a_start, b_start);
        if (BUFFERS == 1) barrier();
    }
    if (BUFFERS > 1) barrier();
}
