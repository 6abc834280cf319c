// Flash decoding: attention for one query, split along the keys.
//
// A workgroup serves the heads that share their keys and values, so that each is read once. A
// worker is a few neighbouring threads, which hold the vectors of one key. Every worker has its own
// running softmax. They are merged within subgroups, then within the workgroup, then across splits.

const int LANES = 8;
const int HEADS = {{ tile.heads }};
const int WORKER_THREADS = {{ tile.worker_threads }};
const int OWN_VECTORS = {{ own_vectors }};
const int BATCH = {{ tile.batch }};  // keys whose loads a worker has in flight together
const int SPLITS = {{ tile.splits }};
const int WIDTH = {{ width }};  // of a value
const int WORKERS = {{ tile.threads }} / WORKER_THREADS;  // on the cache's keys
const int WARPS = THREADS / SUBGROUP;
const int LEAST_SPLIT_KEYS = {{ least_split_iterations }} * WORKERS;
const int RESULTS = (HEADS * WIDTH + THREADS - 1) / THREADS;  // for each thread
const float LOWEST = -3.4028234e38;  // and not minus infinity, from which nothing can be subtracted
#define EACH_HEAD [[unroll]] for (int head = 0; head < HEADS; head++)
#define EACH_VECTOR [[unroll]] for (int v = 0; v < OWN_VECTORS; v++)
#define EACH_LANE [[unroll]] for (int lane = 0; lane < LANES; lane++)

{{ functions }}
float queries[HEADS][OWN_VECTORS][LANES];
float results[HEADS][OWN_VECTORS][LANES];
float highest[HEADS];
float total[HEADS];

shared float warp_results[WARPS][HEADS][OWN_VECTORS * WORKER_THREADS * LANES];
shared vec2 warp_statistics[WARPS][HEADS];

int own_vector(int v) { return v * WORKER_THREADS + remainder(THREAD, WORKER_THREADS); }

void load_queries(int item) {
    EACH_HEAD EACH_VECTOR queries[head][v] = query(item, head, own_vector(v));
}

// Adds a key to the running softmax, and returns its weight.
float add_logit(int head, float logit) {
    float new_highest = max(highest[head], logit);
    float factor = exp(highest[head] - new_highest), weight = exp(logit - new_highest);
    highest[head] = new_highest;
    total[head] = total[head] * factor + weight;
    EACH_VECTOR EACH_LANE results[head][v][lane] *= factor;
    return weight;
}

// The keys of a cache come first. The newest is not in it yet, and has a subgroup to itself.
{% for name in runs %}
struct Fetched_{{ name }} {
    Words_keys_{{ name }} keys[OWN_VECTORS];
    Words_values_{{ name }} values[OWN_VECTORS];
    Words_logits_{{ name }} logits[HEADS];
};

Fetched_{{ name }} fetch_{{ name }}(int item, int key) {
    Fetched_{{ name }} fetched;
    EACH_VECTOR {
        fetched.keys[v] = prefetch_keys_{{ name }}(item, key, own_vector(v));
        fetched.values[v] = prefetch_values_{{ name }}(item, key, own_vector(v));
    }
    EACH_HEAD fetched.logits[head] = prefetch_logits_{{ name }}(item, head, key);
    return fetched;
}

// A worker without a key of its own repeats another's, with a weight of zero.
void attend_{{ name }}(int item, int key, bool is_own, Fetched_{{ name }} fetched) {
    float products[HEADS][1], weights[HEADS];
    EACH_HEAD products[head][0] = 0.0;
    EACH_VECTOR {
        float keys[LANES] = keys_{{ name }}(item, key, own_vector(v), fetched.keys[v]);
        EACH_HEAD EACH_LANE products[head][0] += queries[head][v][lane] * keys[lane];
    }
    EACH_HEAD {
        [[unroll]] for (int distance = 1; distance < WORKER_THREADS; distance *= 2) {
            products[head][0] += subgroupShuffleXor(products[head][0], distance);
        }
        float logit = logits_{{ name }}(item, head, key, products[head], fetched.logits[head])[0];
        weights[head] = add_logit(head, is_own ? logit : -INFINITY);
    }
    EACH_VECTOR {
        float values[LANES] = values_{{ name }}(item, key, own_vector(v), fetched.values[v]);
        EACH_HEAD EACH_LANE results[head][v][lane] += weights[head] * values[lane];
    }
}

{% endfor %}
void attend_to_cache(int item, int first, int stride, int end) {
    int worker = quotient(THREAD, WORKER_THREADS);
    Fetched_old fetched[BATCH];
    [[unroll]] for (int i = 0; i < BATCH; i++) {
        fetched[i] = fetch_old(item, min(first + i * stride + worker, end - 1));
    }
    load_queries(item);
    [[dont_unroll]] for (int start = first; start < end; start += BATCH * stride) {
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            int key = start + i * stride + worker;
            attend_old(item, min(key, end - 1), key < end, fetched[i]);
            fetched[i] = fetch_old(item, min(key + BATCH * stride, end - 1));
        }
    }
}

void merge_workers_of_warp() {
    EACH_HEAD {
        float overall = highest[head];
        [[unroll]] for (int distance = WORKER_THREADS; distance < SUBGROUP; distance *= 2) {
            overall = max(overall, subgroupShuffleXor(overall, distance));
        }
        float factor = exp(highest[head] - overall), sum = total[head] * factor;
        EACH_VECTOR EACH_LANE results[head][v][lane] *= factor;
        [[unroll]] for (int distance = WORKER_THREADS; distance < SUBGROUP; distance *= 2) {
            sum += subgroupShuffleXor(sum, distance);
            EACH_VECTOR EACH_LANE {
                results[head][v][lane] += subgroupShuffleXor(results[head][v][lane], distance);
            }
        }
        if (gl_SubgroupInvocationID == 0) warp_statistics[gl_SubgroupID][head] = vec2(overall, sum);
        if (gl_SubgroupInvocationID < WORKER_THREADS) {
            EACH_VECTOR EACH_LANE {
                int element = own_vector(v) * LANES + lane;
                warp_results[gl_SubgroupID][head][element] = results[head][v][lane];
            }
        }
    }
}

// One element of a result, over some of the keys: their maximum, their sum and their weighted sum.
struct Partial { float highest, total, value; };

{% for name, count in (("warps", "WARPS"), ("splits", "SPLITS")) %}
Partial merged_{{ name }}(Partial partials[{{ count }}]) {
    Partial merged = Partial(LOWEST, 0.0, 0.0);
    [[unroll]] for (int i = 0; i < {{ count }}; i++) {
        merged.highest = max(merged.highest, partials[i].highest);
    }
    [[unroll]] for (int i = 0; i < {{ count }}; i++) {
        float factor = exp(partials[i].highest - merged.highest);
        merged.total += partials[i].total * factor;
        merged.value += partials[i].value * factor;
    }
    return merged;
}

{% endfor %}
// The head and the element of a thread's i-th result. Spare threads repeat the last.
ivec2 result_place(int i) {
    int slot = min(i * THREADS + THREAD, HEADS * WIDTH - 1);
    return ivec2(quotient(slot, WIDTH), remainder(slot, WIDTH));
}

bool has_result(int i) { return i * THREADS + THREAD < HEADS * WIDTH; }

Partial workgroup_partial(ivec2 place) {
    Partial each[WARPS];
    [[unroll]] for (int warp = 0; warp < WARPS; warp++) {
        vec2 statistics = warp_statistics[warp][place.x];
        each[warp] = Partial(statistics.x, statistics.y, warp_results[warp][place.x][place.y]);
    }
    return merged_warps(each);
}

{% if split_k %}
#define PARTIAL float
{% include "split_k.glsl" %}

// Where a head's elements start. Its maximum and its sum follow them.
int partial_start(int item, int split, int head) {
    return ((item * SPLITS + split) * HEADS + head) * (WIDTH + 2);
}

// Returns whether this workgroup now has the results of all that share its keys.
bool merge_splits(int item, int split, int busy_splits, inout Partial own[RESULTS]) {
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 place = result_place(i);
        int start = partial_start(item, split, place.x);
        if (has_result(i)) partials[start + place.y] = own[i].value;
        if (has_result(i) && place.y == 0) {
            partials[start + WIDTH] = own[i].highest;
            partials[start + WIDTH + 1] = own[i].total;
        }
    }
    if (!arrives_last(item, busy_splits)) return false;
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 place = result_place(i);
        Partial each[SPLITS];
        [[unroll]] for (int other = 0; other < SPLITS; other++) {
            int start = partial_start(item, min(other, busy_splits - 1), place.x);
            Partial read = Partial(
                partials[start + WIDTH], partials[start + WIDTH + 1], partials[start + place.y]);
            each[other] = other < busy_splits ? read : Partial(LOWEST, 0.0, 0.0);
        }
        own[i] = merged_splits(each);
    }
    return true;
}

{% endif %}
void run() {
    int items = {{ size(items) }};
    int item = remainder(GROUP, items), split = quotient(GROUP, items);
    int end = {{ size(runs.old) }};
{% if has_limit %}
    int farthest = 1;
    EACH_HEAD farthest = max(farthest, limit(item, head)[0]);
    end = min(end, farthest);
{% endif %}
    // The grid is the same for any length, and the splits that a short one does not need leave.
    int busy_splits = min(quotient(end + LEAST_SPLIT_KEYS - 1, LEAST_SPLIT_KEYS), SPLITS);
    if (split >= busy_splits) return;

    Words_store epilogue_words[RESULTS];
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        epilogue_words[i] = prefetch_store(item, result_place(i).x, result_place(i).y);
    }
    EACH_HEAD {
        EACH_VECTOR EACH_LANE results[head][v][lane] = 0.0;
        highest[head] = LOWEST;
        total[head] = 0.0;
    }
{% if "new" in runs %}
    if (gl_SubgroupID == WARPS - 1) {
        Fetched_new fetched = fetch_new(item, 0);
        load_queries(item);
        attend_new(item, 0, split == 0 && gl_SubgroupInvocationID < WORKER_THREADS, fetched);
    } else {
        attend_to_cache(item, split * WORKERS, busy_splits * WORKERS, end);
    }
{% else %}
    attend_to_cache(item, split * WORKERS, busy_splits * WORKERS, end);
{% endif %}

    merge_workers_of_warp();
    barrier();
    Partial own[RESULTS];
    [[unroll]] for (int i = 0; i < RESULTS; i++) own[i] = workgroup_partial(result_place(i));
{% if split_k %}
    if (busy_splits > 1 && !merge_splits(item, split, busy_splits, own)) return;
{% endif %}
    [[unroll]] for (int i = 0; i < RESULTS; i++) {
        ivec2 place = result_place(i);
        float result[1] = {own[i].value / own[i].total};
        if (has_result(i)) store(item, place.x, place.y, result, epilogue_words[i]);
    }
}
