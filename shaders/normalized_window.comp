// A window, and reductions over the channels of each pixel that it gives, as in a layer norm.
//
// A workgroup slides over all channels of a few blocks, as `window.comp` does. Then teams of
// neighbours in a subgroup take a pixel each. Later stages see the finished ones as `reduced0`,
// `reduced1` and so on.

const int WORKERS = {{ blocking.workers }};
const int BLOCKS = {{ tile.blocks }};
const int VECTORS = {{ shares.vectors }};  // of a pixel, while sliding
const int QUADS = {{ shares.quads }};  // of a pixel, afterwards
const int TEAM = {{ shares.team }};
const int OWN_QUADS = {{ shares.own_quads }};
const int GROUP_PIXELS = {{ shares.pixels }};
const int ROUNDS = {{ shares.rounds }};
const bool PREFETCHES = {{ shares.prefetches | lower }};
#define T float
#define EACH_QUAD [[unroll]] for (int i = 0; i < OWN_QUADS; i++)

{% for stage in stages %}
float reduced{{ loop.index0 }}[1];
{% endfor %}

{{ functions }}
{% include "sliding.glsl" %}

shared vec4 exchanged[WORKERS][GROUP_PIXELS][VECTORS * CHANNELS / 4];

// Spare threads repeat the last block.
int nearest_block(int own) { return min(GROUP * BLOCKS + own, {{ size(blocks) }} - 1); }

void slide_and_share() {
    int worker = quotient(THREAD, BLOCKS * VECTORS), item = remainder(THREAD, BLOCKS * VECTORS);
    int block = quotient(item, VECTORS), vector = remainder(item, VECTORS);
    slide(nearest_block(block), vector, min(worker, WORKERS - 1), WORKERS);
    if (worker >= WORKERS) return;
    [[unroll]] for (int i = 0; i < PIXELS.y * PIXELS.x; i++) {
        float v[CHANNELS] = totals[i / PIXELS.x][i % PIXELS.x];
        [[unroll]] for (int lane = 0; lane < CHANNELS; lane += 4) {
            exchanged[worker][block * PIXELS.y * PIXELS.x + i][(vector * CHANNELS + lane) / 4] =
                vec4(v[lane], v[lane + 1], v[lane + 2], v[lane + 3]);
        }
    }
}

int own_quad(int i) { return i * TEAM + remainder(THREAD, TEAM); }

// The arguments of the functions above, for a team's pixel and a thread's i-th quad.
#define AT(pixel, i) nearest_block(quotient(pixel, PIXELS.y * PIXELS.x)), \
    min(own_quad(i), QUADS - 1), \
    remainder(quotient(pixel, PIXELS.x), PIXELS.y), remainder(pixel, PIXELS.x)

Words_activate activation_words[OWN_QUADS];
Words_store store_words[OWN_QUADS];

void prefetch_epilogues(int pixel) {
    EACH_QUAD {
        activation_words[i] = prefetch_activate(AT(pixel, i));
        store_words[i] = prefetch_store(AT(pixel, i));
    }
}

float[4] window_totals(int pixel, int i) {
    float sums[4];
    [[unroll]] for (int worker = 0; worker < WORKERS; worker++) {
        vec4 part = exchanged[worker][pixel][min(own_quad(i), QUADS - 1)];
        [[unroll]] for (int lane = 0; lane < 4; lane++) {
            sums[lane] = worker == 0 ? part[lane] : combine(sums[lane], part[lane]);
        }
    }
    return sums;
}

float inputs[OWN_QUADS][4];

{% for stage in stages %}
{% set n = loop.index0 %}
float combine{{ n }}(float a, float b) { return {{ stage.combine }}; }

void reduce{{ n }}(int pixel) {
    float total = {{ stage.identity }};
    EACH_QUAD {
        float v[4] = load{{ n }}(AT(pixel, i), inputs[i]);
        float part = combine{{ n }}(combine{{ n }}(v[0], v[1]), combine{{ n }}(v[2], v[3]));
        total = own_quad(i) < QUADS ? combine{{ n }}(total, part) : total;
    }
    [[unroll]] for (int distance = 1; distance < TEAM; distance *= 2) {
        total = combine{{ n }}(total, subgroupShuffleXor(total, distance));
    }
    reduced{{ n }}[0] = total;
}

{% endfor %}
void finish(int pixel) {
    if (!PREFETCHES) prefetch_epilogues(pixel);
    EACH_QUAD inputs[i] = activate(AT(pixel, i), window_totals(pixel, i), activation_words[i]);
{% for stage in stages %}
    reduce{{ loop.index0 }}(pixel);
{% endfor %}
    EACH_QUAD if (own_quad(i) < QUADS) store(AT(pixel, i), inputs[i], store_words[i]);
{% if checks_rows %}
    report_magnified(row_errors(AT(pixel, 0))[0] > 1.0);
{% endif %}
}

void run() {
    int team = quotient(THREAD, TEAM);
    if (PREFETCHES && team < GROUP_PIXELS) prefetch_epilogues(team);
    slide_and_share();
    barrier();
    for (int round = 0; round < ROUNDS; round++) {
        int pixel = round * (THREADS / TEAM) + team;
        int block = GROUP * BLOCKS + quotient(pixel, PIXELS.y * PIXELS.x);
        if (pixel < GROUP_PIXELS && block < {{ size(blocks) }}) finish(pixel);
    }
}
