// Goes through the steps up to that of key `last`. The warp's block is at `key` in each.
void attend(int item, int last, int key) {
    [[dont_unroll]] for (int first = 0; first <= last; first += STEP_KEYS) {
        int start = start_of(first);
        stage_k(item, first, 0, start);
        stage_v(item, first, PART, start + SIZE_k);
        if (first == last) clear_past_end(first, start + SIZE_k);
        barrier();
        if (first < last) {
            fetch_k(item, first + STEP_KEYS, 0);
            fetch_v(item, first + STEP_KEYS, PART);
        }
        find_logits(item, first + key, start + key * STRIDE_k);
{% if rounding %}
        weigh_in_steps(first);
{% else %}
        raise_maxima(first + key);
        weigh();
        add_sums();
{% endif %}
        add_values(start, key);
        if (BUFFERS == 1) barrier();
    }
}
