// A few rows of A times the transpose of one or more matrices of weights, which are read once.
//
// The workers of a group share K, a vector at a time, and each has sums for a few columns of the
// result. If A comes from a normalisation, they first work out its statistics for themselves.
//
// Such a kernel is over in microseconds and finds none of its code in a cache, so the length of the
// code counts as much as the work does.

const int LANES = 8;
const int QUAD = 4;  // quantised weights of so many columns lie side by side
const int ROWS = {{ rows }};
const int COLUMNS = {{ columns }};
const int VECTORS = {{ vectors }};
const int PRODUCTS = {{ products | length }};
const int OWN_COLUMNS = {{ tile.columns }};
const int WORKERS = {{ tile.workers }};
const int BATCH = {{ tile.batch }};  // vectors whose loads are in flight together
const int WARPS = WORKERS / SUBGROUP;
const int TILE_COLUMNS = THREADS / WORKERS * OWN_COLUMNS;
const bool FETCHES_A_EARLY = ROWS == 1;
#define REPEAT [[{{ unroll_on_gpu }}]]

{% for stage in stages %}
float reduced{{ loop.index0 }}[ROWS][1];
{% endfor %}

{{ functions }}
float sums[PRODUCTS][ROWS][OWN_COLUMNS];
Words_load_a fetched_a[BATCH];
shared float warp_sums[WARPS][PRODUCTS][ROWS][TILE_COLUMNS];

// Making a float of a code takes one instruction, if the code becomes mantissa bits under a fixed
// exponent. That adds an offset, which is taken off a vector's sum as its zero point is. Each byte
// is moved to the top of the mantissa first, which keeps the offsets small.
int code_position(int number, int bits) {
    const int TOP_BYTE = 15;
    return TOP_BYTE + number * bits % 8;
}

uint offset_bits(int number, int bits) {
    const int MANTISSA_BITS = 23, EXPONENT_BIAS = 127;
    return uint(EXPONENT_BIAS + MANTISSA_BITS - code_position(number, bits)) << MANTISSA_BITS;
}

float code_plus_offset(uint word, int number, int bits) {
    int position = code_position(number, bits), shift = position - number * bits;
    uint moved = shift >= 0 ? word << shift : word >> -shift;
    return uintBitsToFloat(offset_bits(number, bits) | (moved & (((1u << bits) - 1u) << position)));
}

{% for stage in stages %}
{% set n = loop.index0 %}
shared float warp_terms{{ n }}[THREADS / SUBGROUP][ROWS];

void sum_terms{{ n }}(int worker) {
    int warp = int(gl_SubgroupID);
    REPEAT for (int row = 0; row < ROWS; row++) {
        float total = 0.0;
        REPEAT for (int start = 0; start < VECTORS; start += WORKERS) {
            float terms[LANES] = terms{{ n }}(row, start + worker);
            [[unroll]] for (int lane = 0; lane < LANES; lane++) total += terms[lane];
        }
        [[unroll]] for (int distance = 1; distance < SUBGROUP; distance *= 2) {
            total += subgroupShuffleXor(total, distance);
        }
        reduced{{ n }}[row][0] = total;
        if (WARPS > 1 && gl_SubgroupInvocationID == 0) warp_terms{{ n }}[warp][row] = total;
    }
    if (WARPS == 1) return;
    barrier();
    REPEAT for (int row = 0; row < ROWS; row++) {
        reduced{{ n }}[row][0] = 0.0;
        [[unroll]] for (int i = 0; i < WARPS; i++) {
            reduced{{ n }}[row][0] += warp_terms{{ n }}[i][row];
        }
    }
}

{% endfor %}
{% for bits in products %}
{% set p = loop.index0 %}
{% if bits %}
const int WORDS{{ p }} = LANES * {{ bits }} / 32;
Words_codes{{ p }} fetched_codes{{ p }}[BATCH][OWN_COLUMNS / QUAD][WORDS{{ p }}];
Words_scales{{ p }} fetched_scales{{ p }}[BATCH][OWN_COLUMNS / QUAD];
Words_zeros{{ p }} fetched_zeros{{ p }}[BATCH][OWN_COLUMNS / QUAD];

void fetch{{ p }}(int i, int first_column, int vector) {
    [[unroll]] for (int q = 0; q < OWN_COLUMNS / QUAD; q++) {
        int quad = quotient(first_column, QUAD) + q;
        [[unroll]] for (int word = 0; word < WORDS{{ p }}; word++) {
            fetched_codes{{ p }}[i][q][word] = prefetch_codes{{ p }}(quad, vector, word);
        }
        fetched_scales{{ p }}[i][q] = prefetch_scales{{ p }}(quad, vector);
        fetched_zeros{{ p }}[i][q] = prefetch_zeros{{ p }}(quad, vector);
    }
}

// A vector has one scale and one zero point, so they are applied to its sum and not to each code.
void multiply{{ p }}(int i, int first_column, int vector, float a[ROWS][LANES]) {
    const int PER_WORD = LANES / WORDS{{ p }};
    float a_sums[ROWS], offset_sums[ROWS];
    [[unroll]] for (int row = 0; row < ROWS; row++) {
        a_sums[row] = offset_sums[row] = 0.0;
        [[unroll]] for (int lane = 0; lane < LANES; lane++) {
            a_sums[row] += a[row][lane];
            offset_sums[row] += a[row][lane] * uintBitsToFloat(offset_bits(lane, {{ bits }}));
        }
    }
    [[unroll]] for (int q = 0; q < OWN_COLUMNS / QUAD; q++) {
        int quad = quotient(first_column, QUAD) + q;
        uint words[WORDS{{ p }}][QUAD];
        [[unroll]] for (int word = 0; word < WORDS{{ p }}; word++) {
            words[word] = codes{{ p }}(quad, vector, word, fetched_codes{{ p }}[i][q][word]);
        }
        float scales[QUAD] = scales{{ p }}(quad, vector, fetched_scales{{ p }}[i][q]);
        float zeros[QUAD] = zeros{{ p }}(quad, vector, fetched_zeros{{ p }}[i][q]);
        [[unroll]] for (int j = 0; j < QUAD; j++) {
            float codes[LANES];
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                uint word = words[lane / PER_WORD][j];
                codes[lane] = code_plus_offset(word, lane % PER_WORD, {{ bits }});
            }
            [[unroll]] for (int row = 0; row < ROWS; row++) {
                float total = -(offset_sums[row] + zeros[j] * a_sums[row]);
                [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                    total += codes[lane] * a[row][lane];
                }
                sums[{{ p }}][row][q * QUAD + j] += total * scales[j];
            }
        }
    }
}

// Taking off the offsets makes NaN of an infinity, so a sum that is NaN is made again without them.
float plain_total{{ p }}(int row, int column) {
    float total = 0.0;
    [[dont_unroll]] for (int vector = 0; vector < VECTORS; vector++) {
        float a[LANES] = load_a(row, vector, prefetch_load_a(row, vector));
        float weights[LANES] = weights{{ p }}(column, vector, prefetch_weights{{ p }}(column, vector));
        [[unroll]] for (int lane = 0; lane < LANES; lane++) total += weights[lane] * a[lane];
    }
    return total;
}
{% else %}
Words_weights{{ p }} fetched_weights{{ p }}[BATCH][OWN_COLUMNS];

void fetch{{ p }}(int i, int first_column, int vector) {
    [[unroll]] for (int j = 0; j < OWN_COLUMNS; j++) {
        fetched_weights{{ p }}[i][j] = prefetch_weights{{ p }}(first_column + j, vector);
    }
}

void multiply{{ p }}(int i, int first_column, int vector, float a[ROWS][LANES]) {
    [[unroll]] for (int j = 0; j < OWN_COLUMNS; j++) {
        int column = first_column + j;
        float weights[LANES] = weights{{ p }}(column, vector, fetched_weights{{ p }}[i][j]);
        [[unroll]] for (int row = 0; row < ROWS; row++) {
            [[unroll]] for (int lane = 0; lane < LANES; lane++) {
                sums[{{ p }}][row][j] += weights[lane] * a[row][lane];
            }
        }
    }
}
{% endif %}

{% endfor %}
void fetch(int i, int first_column, int vector) {
{% for bits in products %}
    fetch{{ loop.index0 }}(i, first_column, vector);
{% endfor %}
    if (FETCHES_A_EARLY) fetched_a[i] = prefetch_load_a(0, vector);
}

void multiply(int i, int first_column, int vector) {
    float a[ROWS][LANES];
    [[unroll]] for (int row = 0; row < ROWS; row++) {
        a[row] = load_a(row, vector, FETCHES_A_EARLY ? fetched_a[i] : prefetch_load_a(row, vector));
    }
{% for bits in products %}
    multiply{{ loop.index0 }}(i, first_column, vector, a);
{% endfor %}
}

// Adds up each column over a subgroup. In the first rounds, partners hand each other half of the
// columns that they have left, so a thread ends with the sum of one: that of `summed_column`.
float subgroup_sum(float values[OWN_COLUMNS]) {
    [[unroll]] for (int left = OWN_COLUMNS / 2; left > 0; left /= 2) {
        bool keeps_upper = (int(gl_SubgroupInvocationID) & left) != 0;
        [[unroll]] for (int j = 0; j < left; j++) {
            float kept = keeps_upper ? values[j + left] : values[j];
            float given = keeps_upper ? values[j] : values[j + left];
            values[j] = kept + subgroupShuffleXor(given, left);
        }
    }
    [[unroll]] for (int distance = OWN_COLUMNS; distance < SUBGROUP; distance *= 2) {
        values[0] += subgroupShuffleXor(values[0], distance);
    }
    return values[0];
}

int summed_column() { return int(gl_SubgroupInvocationID) & (OWN_COLUMNS - 1); }

void run() {
    int worker = remainder(THREAD, WORKERS);
    int own_columns = quotient(THREAD, WORKERS) * OWN_COLUMNS;
    int first_column = GROUP * TILE_COLUMNS + own_columns;
    [[unroll]] for (int i = 0; i < BATCH; i++) fetch(i, first_column, i * WORKERS + worker);

    // Each of the first threads finishes one result.
    int result_row = min(quotient(THREAD, TILE_COLUMNS), ROWS - 1);
    int result_column = remainder(THREAD, TILE_COLUMNS);
    Words_store epilogue_words = prefetch_store(result_row, GROUP * TILE_COLUMNS + result_column);

{% for stage in stages %}
    sum_terms{{ loop.index0 }}(worker);
{% endfor %}
    [[unroll]] for (int n = 0; n < PRODUCTS * ROWS; n++) {
        [[unroll]] for (int j = 0; j < OWN_COLUMNS; j++) sums[n / ROWS][n % ROWS][j] = 0.0;
    }
    const int STRIDE = BATCH * WORKERS;
    [[dont_unroll]] for (int start = 0; start < VECTORS; start += STRIDE) {
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            int vector = start + i * WORKERS + worker;
            multiply(i, first_column, vector);
            bool goes_on = STRIDE < VECTORS && start + STRIDE < VECTORS;
            if (goes_on) fetch(i, first_column, vector + STRIDE);
        }
    }

    int warp = quotient(worker, SUBGROUP);
    [[unroll]] for (int n = 0; n < PRODUCTS * ROWS; n++) {
        float total = subgroup_sum(sums[n / ROWS][n % ROWS]);
        if (gl_SubgroupInvocationID < OWN_COLUMNS) {
            warp_sums[warp][n / ROWS][n % ROWS][own_columns + summed_column()] = total;
        }
    }
    barrier();
    if (THREAD >= ROWS * TILE_COLUMNS) return;
    float totals[PRODUCTS][1];
    [[unroll]] for (int p = 0; p < PRODUCTS; p++) {
        totals[p][0] = 0.0;
        [[unroll]] for (int i = 0; i < WARPS; i++) {
            totals[p][0] += warp_sums[i][p][result_row][result_column];
        }
    }
    int column = GROUP * TILE_COLUMNS + result_column;
{% for bits in products %}
{% if bits %}
{% set p = loop.index0 %}
    if (op_isnan(totals[{{ p }}][0])) totals[{{ p }}][0] = plain_total{{ p }}(result_row, column);
{% endif %}
{% endfor %}
    store(result_row, column, totals, epilogue_words);
}
