// Weights that a model quantises. They can be rounded only once the sum of their row is known, so a
// first pass over the keys finds that, and the second computes the logits again.

float inverse_totals[FRAGMENTS][VECTORS_A];

// Exactly 1 at the maximum, since equal logits can give weights that all lie on a tie.
float power(float logit, float maximum) { return op_exp(logit - maximum); }

void measure_block(int i, int first_key) {
    float maxima[VECTORS_A] = new_maxima(i, first_key);
    EACH_VECTOR total[i][v] *= power(highest[i][v], maxima[v]);
    EACH_VECTOR EACH_LANE total[i][v] += power(scores[i][v][lane], maxima[v]);
    highest[i] = maxima;
}

// It ends with the first keys fetched again.
void measure_rows(int item, int last) {
    [[dont_unroll]] for (int first = 0; first <= last; first += STEP_KEYS) {
        stage_k(item, first, 0, start_of(first));
        barrier();
        fetch_k(item, first < last ? first + STEP_KEYS : 0, 0);
        find_logits(item, first, start_of(first));
        EACH_FRAGMENT measure_block(i, first);
        if (BUFFERS == 1 || first == last) barrier();
    }
    EACH_FRAGMENT EACH_VECTOR inverse_totals[i][v] = 1.0 / row_sum(total[i], v);
}

void weigh_in_steps(int first_key) {
    EACH_FRAGMENT {
        float steps[VECTORS_A][LANES];
        hide_unseen_keys(i, first_key);
        EACH_VECTOR EACH_LANE {
            float weight = power(scores[i][v][lane], highest[i][v]) * inverse_totals[i][v];
{% if zero_if_blind %}
            weight = weight > 0.0 ? weight : 0.0;  // and not NaN
{% endif %}
            steps[v][lane] = op_nearest_quotient(weight, {{ rounding | join(", ") }});
        }
        weights[i] = as_operand(i, steps);
    }
}
