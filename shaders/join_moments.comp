// Workers join the partial moments of a result. Neighbouring threads have neighbouring results.

const int SHARERS = {{ sharers }};  // the results in a workgroup
const int WORKERS = THREADS / SHARERS;
const int BATCH = {{ batch }};
const int JUDGED = {{ judged }};  // together, for their precision
#define RESULTS {{ size(results) }}
#define TERMS {{ size(terms) }}

{{ functions }}
{% include "moments.glsl" %}
shared float exchanged[3][THREADS];

vec3 exchanged_by(int thread) {
    return vec3(exchanged[0][thread], exchanged[1][thread], exchanged[2][thread]);
}

void run() {
    int worker = quotient(THREAD, SHARERS), result = GROUP * SHARERS + remainder(THREAD, SHARERS);
    vec3 total = vec3(0);
    for (int start = 0; start < TERMS; start += BATCH * WORKERS) {
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            int term = start + i * WORKERS + worker;
            vec3 part = from_words(load_partial(min(result, RESULTS - 1), min(term, TERMS - 1)));
            total = merge_moments(total, term < TERMS ? part : vec3(0));
        }
    }
    [[unroll]] for (int left = THREADS; left >= SHARERS; left /= 2) {
        if (THREAD < left) {
            if (left < THREADS) total = merge_moments(total, exchanged_by(THREAD + left));
            [[unroll]] for (int i = 0; i < 3; i++) exchanged[i][THREAD] = total[i];
        }
        barrier();
    }
    if (worker > 0 || result >= RESULTS) return;
    vec3 planes = planes_of0(total);
    [[unroll]] for (int plane = 0; plane < 3; plane++) store(result, plane, float[1](planes[plane]));
{% if checks %}
    float errors = 0.0;
    [[unroll]] for (int i = 0; i < JUDGED; i++) {
        int other = THREAD - THREAD % JUDGED + i;
        if (GROUP * SHARERS + other < RESULTS) {
            errors += rounding_error0(planes_of0(exchanged_by(other)));
        }
    }
    report_magnified(errors > JUDGED);
{% endif %}
}
