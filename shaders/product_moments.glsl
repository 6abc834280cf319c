// What a product does for the normalisations beside it: it joins the partial moments of the rows
// that it reads, and takes those of the rows or columns that it stores.
{% include "moments.glsl" %}
{% if joins %}
// Neighbouring threads share the parts of a row.
const int JOINERS = {{ joiners }};
const int JOINED_ROWS = (TILE.x * JOINERS + THREADS - 1) / THREADS;  // for each thread
#define EACH_JOINED_ROW [[unroll]] for (int i = 0; i < JOINED_ROWS; i++)
#define EACH_PART(parts) [[unroll]] for (int j = 0; j * JOINERS < parts; j++)

{% for join in joins %}
vec3 fetched_parts{{ loop.index0 }}[JOINED_ROWS][({{ join.parts }} + JOINERS - 1) / JOINERS];
shared vec2 joined{{ loop.index0 }}[TILE.x];  // the mean and the scale
{% endfor %}

int joined_row(int i) { return quotient(i * THREADS + THREAD, JOINERS); }

int joined_part(int j) { return j * JOINERS + remainder(THREAD, JOINERS); }

void fetch_parts(int item, ivec2 corner) {
    EACH_JOINED_ROW {
        int row = min(corner.x + min(joined_row(i), TILE.x - 1), ROWS - 1);
{% for join in joins %}
        EACH_PART({{ join.parts }}) {
            int part = min(joined_part(j), {{ join.parts - 1 }});
            fetched_parts{{ loop.index0 }}[i][j] = from_words(load_partial{{ loop.index0 }}(item, row, part));
        }
{% endfor %}
    }
}

float summed_over_joiners(float x) {
{% if subgroup %}
    [[unroll]] for (int distance = 1; distance < JOINERS; distance *= 2) {
        x += subgroupShuffleXor(x, distance);
    }
{% endif %}
    return x;
}

// The parts of a row are equally long. A barrier must follow before the epilogue.
void join_parts() {
{% for join in joins %}
    EACH_JOINED_ROW {
        const int PARTS = {{ join.parts }};
        float mean = 0.0, squares = 0.0;
        EACH_PART(PARTS) if (joined_part(j) < PARTS) mean += fetched_parts{{ loop.index0 }}[i][j].y;
        mean = summed_over_joiners(mean) / PARTS;
        EACH_PART(PARTS) if (joined_part(j) < PARTS) {
            vec3 part = fetched_parts{{ loop.index0 }}[i][j];
            squares += part.z + {{ join.length // join.parts }} * (part.y - mean) * (part.y - mean);
        }
        vec3 planes = planes_of{{ loop.index0 }}(vec3({{ join.length }}, mean, summed_over_joiners(squares)));
        if (joined_row(i) < TILE.x && joined_part(0) == 0) {
            joined{{ loop.index0 }}[joined_row(i)] = planes.xz;
            report_magnified(rounding_error{{ loop.index0 }}(planes) > 1.0);
        }
    }
{% endfor %}
}

{% endif %}
void before_store(int row) {
{% for join in joins %}
    planes{{ loop.index0 }}[0][0] = joined{{ loop.index0 }}[row].x;
    planes{{ loop.index0 }}[2][0] = joined{{ loop.index0 }}[row].y;
{% endfor %}
    is_kept = false;
}

{% if takes == "rows" %}
const int SPAN = {{ span }};  // the columns of a part, which neighbouring threads have

void after_store(int item, ivec2 position) {
    float mean = 0.0, squares = 0.0;
    [[unroll]] for (int lane = 0; lane < LANES; lane++) mean += kept[lane];
    mean /= LANES;
    [[unroll]] for (int lane = 0; lane < LANES; lane++) {
        squares += (kept[lane] - mean) * (kept[lane] - mean);
    }
{% if subgroup %}
    [[unroll]] for (int distance = 1; distance * LANES < SPAN; distance *= 2) {
        float gap = subgroupShuffleXor(mean, distance) - mean;
        squares += subgroupShuffleXor(squares, distance) + gap * gap * (distance * LANES / 2);
        mean += 0.5 * gap;
    }
{% endif %}
    if (is_kept && remainder(position.y, SPAN / LANES) == 0) {
        int part = quotient(position.y, SPAN / LANES);
        store_moments(item, position.x, part, to_words(vec3(SPAN, mean, squares)));
    }
}

{% elif takes == "columns" %}
const int SPAN = {{ span }};  // the columns of a part, which are channels of one group
const int SPANS = LANES / SPAN;
#define EACH_SPAN [[unroll]] for (int span = 0; span < SPANS; span++)

// All of a thread's vectors are of the same columns. It sums their distances from the first value,
// and the squares of those. That value is one of few, so its own deviation cancels few digits.
float own_count = 0.0;
vec3 own_sums[SPANS] = vec3[SPANS]({{ (["vec3(0)"] * (engine.lanes // span)) | join(", ") }});

void after_store(int item, ivec2 position) {
    if (!is_kept) return;
    EACH_SPAN {
        if (own_count == 0.0) own_sums[span].x = kept[span * SPAN];
        [[unroll]] for (int i = 0; i < SPAN; i++) {
            float gap = kept[span * SPAN + i] - own_sums[span].x;
            own_sums[span].yz += vec2(gap, gap * gap);
        }
    }
    own_count += SPAN;
}

#define EXCHANGED(word) staged[quotient(word, 4)][remainder(word, 4)]

// `tile_row` counts through all items.
void after_tile(int tile_row, ivec2 corner) {
    const int WORDS = 2 * SPANS + 1;  // a mean and a sum of squares for each, and the count
    barrier();
    EACH_SPAN {
        vec3 sums = own_sums[span];
        float shift = sums.y / max(own_count, 1.0);
        EXCHANGED(THREAD * WORDS + 2 * span) = floatBitsToUint(sums.x + shift);
        EXCHANGED(THREAD * WORDS + 2 * span + 1) = floatBitsToUint(abs(sums.z - shift * sums.y));
    }
    EXCHANGED(THREAD * WORDS + WORDS - 1) = floatBitsToUint(own_count);
    barrier();
    for (int own = THREAD; own < TILE.y / SPAN; own += THREADS) {
        vec3 total = vec3(0);
        [[{{ unroll_on_gpu }}]] for (int sharer = 0; sharer < THREADS / RESULT_VECTORS; sharer++) {
            int first = (sharer * RESULT_VECTORS + quotient(own, SPANS)) * WORDS;
            int mean = first + 2 * remainder(own, SPANS);
            uvec3 part = uvec3(EXCHANGED(first + WORDS - 1), EXCHANGED(mean), EXCHANGED(mean + 1));
            total = merge_moments(total, uintBitsToFloat(part));
        }
        int column = corner.y + own * SPAN;
        if (column < COLUMNS) {
            store_moments(quotient(tile_row * COLUMNS + column, SPAN), to_words(total));
        }
    }
}

{% endif %}
