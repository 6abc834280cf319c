// Moves rows of queries, keys and values to shared memory, with a plane for each limb. `fetch` asks
// for them, and `stage` later stores them. Keys go to their places along the fragments of their
// block, so that a thread has the weights of whole vectors of keys.

int place_of(int key) {
    int place = key & -BLOCK;
{% for step in engine.places %}
    place += (key >> {{ loop.index0 }} & 1) * {{ step }};
{% endfor %}
    return place;
}

{% for name, rows, length, stride in (
    ("q", "ROWS", "(DEPTH / PARTS)", shared.query_stride),
    ("k", "STEP_KEYS", "DEPTH", shared.key_stride),
    ("v", "STEP_KEYS", "WIDTH", shared.value_stride) if engine.transposes_values else
    ("v", "WIDTH", "STEP_KEYS", shared.value_stride)) %}
const int STRIDE_{{ name }} = {{ stride }};
const int PLANE_{{ name }} = {{ rows }} * STRIDE_{{ name }};
const int SIZE_{{ name }} = LIMBS * PLANE_{{ name }};
const int SLOTS_{{ name }} = {{ rows }} * {{ length }} / LANES;
const int LOADS_{{ name }} = (SLOTS_{{ name }} + THREADS - 1) / THREADS;
Words_load_{{ name }} fetched_{{ name }}[LOADS_{{ name }}];
int places_{{ name }}[LOADS_{{ name }}];

// The row and the vector that a thread moves. Spare threads repeat the last.
ivec2 slot_{{ name }}(int i) {
    const int VECTORS = {{ length }} / LANES;
    if (THREADS % VECTORS == 0 && (i + 1) * THREADS <= SLOTS_{{ name }}) {
        return ivec2(i * THREADS / VECTORS + quotient(THREAD, VECTORS), remainder(THREAD, VECTORS));
    }
    int slot = min(i * THREADS + THREAD, SLOTS_{{ name }} - 1);
    return ivec2(quotient(slot, VECTORS), remainder(slot, VECTORS));
}

void find_places_{{ name }}() {
    REPEAT for (int i = 0; i < LOADS_{{ name }}; i++) {
        ivec2 slot = slot_{{ name }}(i);
{% if rows == "STEP_KEYS" %}
        // Where a thread's keys have no bit in common but its own, their distances are constants.
        const int APART = THREADS * LANES / {{ length }};
        bool is_regular = APART * {{ length }} == THREADS * LANES && (APART & (APART - 1)) == 0
            && (i + 1) * THREADS <= SLOTS_{{ name }};
        slot.x = is_regular ? place_of(slot_{{ name }}(0).x) + place_of(i * APART) : place_of(slot.x);
{% endif %}
        places_{{ name }}[i] = slot.x * STRIDE_{{ name }} + slot.y;
    }
}

// The row and the run of the loader. Rows past the end repeat the last one.
ivec2 source_{{ name }}(int first, int part, int i) {
{% if length == "STEP_KEYS" %}
    ivec2 source = ivec2(slot_{{ name }}(i).x, quotient(first, STEP_KEYS));
{% else %}
    ivec2 source = ivec2(first + slot_{{ name }}(i).x, part);
{% endif %}
{% if operands[name].last_row is not none %}
    source.x = min(source.x, {{ size(operands[name].last_row) }});
{% endif %}
    return source;
}

void fetch_{{ name }}(int item, int first, int part) {
    REPEAT for (int i = 0; i < LOADS_{{ name }}; i++) {
        ivec2 source = source_{{ name }}(first, part, i), slot = slot_{{ name }}(i);
        fetched_{{ name }}[i] = prefetch_load_{{ name }}(item, source.x, source.y, 0, slot.y, 0);
    }
}

void stage_{{ name }}(int item, int first, int part, int start) {
    REPEAT for (int i = 0; i < LOADS_{{ name }}; i++) {
        ivec2 source = source_{{ name }}(first, part, i), slot = slot_{{ name }}(i);
        uvec4 words[LIMBS] = limb_words(
            load_{{ name }}(item, source.x, source.y, 0, slot.y, 0, fetched_{{ name }}[i]));
        bool is_own = (i + 1) * THREADS <= SLOTS_{{ name }}
            || i * THREADS + THREAD < SLOTS_{{ name }};
        int index = start + places_{{ name }}[i];
        if (is_own) EACH_LIMB staged[index + limb * PLANE_{{ name }}] = words[limb];
    }
}

{% endfor %}
// Once, since NVIDIA's compiler would leave it in the loop.
void find_places() {
    find_places_q();
    find_places_k();
    find_places_v();
}

// Values past the end have weights of zero, which would make NaN of an infinity.
void clear_past_end(int first, int start) {
{% if engine.transposes_values and operands.v.last_row is not none %}
    REPEAT for (int i = 0; i < LOADS_v; i++) {
        bool is_past = i * THREADS + THREAD < SLOTS_v && first + slot_v(i).x >= KEYS;
        if (is_past) EACH_LIMB staged[start + places_v[i] + limb * PLANE_v] = uvec4(0);
    }
{% endif %}
}

{% for name, side, order in (("q", "A", "BY_ROWS"), ("k", "B", "BY_COLUMNS")) %}
Slice{{ side }} staged_slice_{{ name }}(int start, int number) {
    Slice{{ side }} slice;
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) EACH_LIMB {
        int index = start + limb * PLANE_{{ name }} + (number * BLOCK + f * FRAGMENT_DEPTH) / LANES;
        coopMatLoad(slice[f][limb], staged, index, STRIDE_{{ name }}, {{ order }});
    }
    return slice;
}

{% endfor %}
// The j-th fragment along the width, of the block of values from a key of the step on.
SliceB staged_values(int start, int key, int j) {
    SliceB slice;
    [[unroll]] for (int f = 0; f < SLICE_FRAGMENTS; f++) EACH_LIMB {
        int plane = start + limb * PLANE_v;
        int first_key = key + f * FRAGMENT_DEPTH, first_element = j * FRAGMENT.y;
{% if engine.transposes_values %}
        int index = plane + first_key * STRIDE_v + quotient(first_element, LANES);
        coopMatLoad(slice[f][limb], staged, index, STRIDE_v, BY_ROWS);
{% else %}
        int index = plane + first_element * STRIDE_v + quotient(first_key, LANES);
        coopMatLoad(slice[f][limb], staged, index, STRIDE_v, BY_COLUMNS);
{% endif %}
    }
    return slice;
}
