// Loads of slices straight from memory.
//
// `sides` says which operands to write them for, and whether each is A or B. `fetch` asks for the
// words of a slice, and `fill` later makes it of them. A slice is given as its run and its phase.
{% for name, operand in operands.items() if name in sides %}
{% set side = sides[name] %}
struct Fetched_{{ name }} { Words_load_{{ name }} words[VECTORS_{{ side }}][{{ operand.limbs }}]; };

// Rows past the end repeat the last one, and their results are never used.
ivec2 place_{{ name }}(int first_row, int v) {
    ivec2 place = slot_{{ side }}(v) + ivec2(first_row, 0);
{% if operand.last_row is not none %}
    place.x = min(place.x, {{ size(operand.last_row) }});
{% endif %}
    return place;
}

Fetched_{{ name }} fetch_{{ name }}(int item, int first_row, ivec2 slice) {
    Fetched_{{ name }} fetched;
    [[unroll]] for (int v = 0; v < VECTORS_{{ side }}; v++) {
        ivec2 place = place_{{ name }}(first_row, v);
        [[unroll]] for (int limb = 0; limb < {{ operand.limbs }}; limb++) {
            fetched.words[v][limb] = prefetch_load_{{ name }}(
                item, place.x, slice.x, slice.y, place.y, limb);
        }
    }
    return fetched;
}

Slice{{ side }} fill_{{ name }}(int item, int first_row, ivec2 slice, Fetched_{{ name }} fetched) {
    HALF halves[VECTORS_{{ side }}][LIMBS][LANES];
    [[unroll]] for (int v = 0; v < VECTORS_{{ side }}; v++) {
        ivec2 place = place_{{ name }}(first_row, v);
{% if operand.moves_halves %}
        [[unroll]] for (int limb = 0; limb < LIMBS; limb++) {
            uvec4 words = load_{{ name }}(
                item, place.x, slice.x, slice.y, place.y, limb, fetched.words[v][limb]);
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
{% if operand.interleaved %}
                int pair = (v * LANES + lane) / 2;
                halves[pair % VECTORS_{{ side }}][limb][pair / VECTORS_{{ side }} * 2 + lane % 2] =
                    element(words, lane);
{% else %}
                halves[v][limb][lane] = element(words, lane);
{% endif %}
            }
        }
{% else %}
        float values[LANES] = load_{{ name }}(
            item, place.x, slice.x, slice.y, place.y, 0, fetched.words[v][0]);
        split(values, halves[v]);
{% endif %}
    }
    return slice_{{ side }}(halves);
}

{% endfor %}
