// As `in_step.glsl`, but the values lag a step behind the keys, so that matrix units have work while
// the weights are found. Those are first tried under the old maxima, which nearly always do.

// Whether halves hold this thread's weights, and its queries see the whole block.
bool weights_stand(int first_key) {
    const float HEAVIEST = 16384.0;
    bool stand = true;
    EACH_FRAGMENT EACH_VECTOR {
        stand = stand && sums[i][v] <= HEAVIEST;
        if ({{ has_edge | lower }}) stand = stand && first_key + BLOCK <= ends[i][v];
    }
    return stand;
}

void attend(int item, int last, int key) {
    stage_k(item, 0, 0, 0);
    barrier();
    fetch_k(item, min(STEP_KEYS, last), 0);
    find_logits(item, key, key * STRIDE_k);
    EACH_FRAGMENT highest[i] = new_maxima(i, key);
    weigh();
    add_sums();
    // The branch comes last: NVIDIA's compiler copies the results if their products follow one.
    [[dont_unroll]] for (int first = STEP_KEYS; first <= last; first += STEP_KEYS) {
        int start = start_of(first);
        if (BUFFERS == 1) barrier();
        stage_k(item, first, 0, start);
        stage_v(item, first - STEP_KEYS, PART, start + SIZE_k);
        barrier();
        fetch_k(item, min(first + STEP_KEYS, last), 0);
        fetch_v(item, first, PART);
        find_logits(item, first + key, start + key * STRIDE_k);
        add_values(start, key);
        weigh();
        if (!subgroupAll(weights_stand(first + key))) {
            raise_maxima(first + key);
            weigh();
        }
        add_sums();
    }
    int start = start_of(last + STEP_KEYS);
    if (BUFFERS == 1) barrier();
    stage_v(item, last, PART, start + SIZE_k);
    clear_past_end(last, start + SIZE_k);
    barrier();
    add_values(start, key);
}
