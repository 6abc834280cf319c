// The running softmax. A row's weights are taken under the maximum of its logits, as last raised.

SliceA weights[FRAGMENTS];
float sums[FRAGMENTS][VECTORS_A];  // of a thread's weights in the block

// The logarithm of a weight to base 2, in one FMA. The shift's rounding error cancels along a row,
// but must stay small. Where it would not, logits are equal or far apart, and any rate will do.
float exponent(float logit, float maximum) {
    const float LOG2_E = 1.44269504, LARGE = 3e7;
    float rate = abs(maximum) < LARGE ? LOG2_E : 1.0;
    precise float shift = -maximum * rate;
    return fma(logit, rate, shift);
}

// What turns weights under an old maximum into those under a higher one.
float shrinkage(float old, float maximum) {
    return exp2(exponent(old, maximum) - exponent(old, old));
}

void hide_unseen_keys(int i, int first_key) {
    EACH_VECTOR EACH_LANE {
        bool is_seen = lane < ends[i][v] - first_key - slot_A(v).y * LANES;
        if ({{ has_edge | lower }}) scores[i][v][lane] = is_seen ? scores[i][v][lane] : -INFINITY;
    }
}

// Each row's maximum, with the keys of this block that its query sees.
float[VECTORS_A] new_maxima(int i, int first_key) {
    float own[VECTORS_A] = highest[i], maxima[VECTORS_A];
    hide_unseen_keys(i, first_key);
    EACH_VECTOR EACH_LANE own[v] = max(own[v], scores[i][v][lane]);
    EACH_VECTOR maxima[v] = row_maximum(own, v);
    return maxima;
}

// Also shrinks what has been summed under the old ones.
void raise_maxima(int first_key) {
    EACH_FRAGMENT {
        float maxima[VECTORS_A] = new_maxima(i, first_key), factors[VECTORS_A];
        EACH_VECTOR factors[v] = shrinkage(highest[i][v], maxima[v]);
        EACH_VECTOR total[i][v] *= factors[v];
        highest[i] = maxima;
        FRAGMENT_SUM shrink = spread_over_rows(i, factors);
        REPEAT for (int j = 0; j < VALUE_FRAGMENTS; j++) results[i][j] = results[i][j] * shrink;
    }
}

void weigh() {
    EACH_FRAGMENT {
        float powers[VECTORS_A][LANES];
        EACH_VECTOR EACH_LANE {
            powers[v][lane] = exp2(exponent(scores[i][v][lane], highest[i][v]));
            sums[i][v] = lane == 0 ? powers[v][lane] : sums[i][v] + powers[v][lane];
        }
        weights[i] = as_operand(i, powers);
    }
}

void add_sums() { EACH_FRAGMENT EACH_VECTOR total[i][v] += sums[i][v]; }
