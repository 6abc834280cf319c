// A thread holds the same elements of a sum as of A, so it gets at its own directly.

void keep_products(int i, int f, FRAGMENT_SUM products) {
    int first_lane = f * (LANES / SLICE_FRAGMENTS);
{% for vector, lane in engine.shares[0].elements %}
    scores[i][{{ vector }}][first_lane + {{ lane }}] = products[{{ loop.index0 }}];
{% endfor %}
}

void collect_products() {}

FRAGMENT_SUM spread_over_rows(int i, float values[VECTORS_A]) {
    FRAGMENT_SUM spread;
{% for vector, lane in engine.shares[0].elements %}
    spread[{{ loop.index0 }}] = values[{{ vector }}];
{% endfor %}
    return spread;
}

SliceA as_operand(int i, float vectors[VECTORS_A][LANES]) {
    HALF halves[VECTORS_A][LIMBS][LANES];
    EACH_VECTOR split(vectors[v], halves[v]);
    return slice_A(halves);
}
