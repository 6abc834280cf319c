// Weights that a model quantises. They can be rounded only once the sum of their row is known, so a
// first pass over the keys finds that, and the second computes the logits again.

float inverse_totals[FRAGMENTS][VECTORS_A];

// It ends with the first keys fetched again.
void measure_rows(int item, int last) {
    [[dont_unroll]] for (int first = 0; first <= last; first += STEP_KEYS) {
        stage_k(item, first, 0, start_of(first));
        barrier();
        fetch_k(item, first < last ? first + STEP_KEYS : 0, 0);
        find_logits(item, first, start_of(first));
        raise_maxima(first);
        weigh();
        add_sums();
        if (BUFFERS == 1 || first == last) barrier();
    }
    EACH_FRAGMENT EACH_VECTOR inverse_totals[i][v] = 1.0 / row_sum(total[i], v);
    // Those were zeros already, but without this they would take registers in the loop.
    clear_results();
}

void weigh_in_steps(int first_key) {
    EACH_FRAGMENT {
        float steps[VECTORS_A][LANES];
        hide_unseen_keys(i, first_key);
        EACH_VECTOR EACH_LANE {
            float weight = exp2(exponent(scores[i][v][lane], highest[i][v])) * inverse_totals[i][v];
            weight = weight > 0.0 ? weight : 0.0;  // and not NaN, as for a query that sees no key
            steps[v][lane] = op_nearest_quotient(weight, {{ rounding | join(", ") }});
        }
        weights[i] = as_operand(i, steps);
    }
}
