// Reporting to the host, which looks at these words after the run.
layout(binding = {{ status.first_binding }}) buffer Status { int status[]; };

// From here on, rounding to half precision gives infinity.
const float HALF_LIMIT = 65520.0;

// Orders finite numbers by magnitude, with infinity and NaN wrapped around to below them all.
uint finite_rank(float x) {
    const uint EXPONENT_STEP = 1u << 24;
    return 2u * floatBitsToUint(x) + EXPONENT_STEP;
}

// Gathered here and reported at the end, so that no branch keeps loads from overlapping.
// A flag would make each check wait much longer for the one before.
uint highest_rank = 0u;

void check_half(inout uint highest, float x, bool used) {
    highest = max(highest, used ? finite_rank(x) : 0u);
}

bool not_finite = false;

float op_expect_finite(float x) {
    not_finite = any(bvec2(not_finite, (floatBitsToUint(x) & 0x7F800000u) == 0x7F800000u));
    return x;
}

void report_values() {
    if (highest_rank >= finite_rank(HALF_LIMIT)) status[{{ words.OVERFLOW.value }}] = 1;
    if (not_finite) status[{{ words.NOT_FINITE.value }}] = 1;
}

// A driver that caps loops lets none go round twice once the cap is reached.
void report_cut_loops() {
    uint two = gl_NumWorkGroups.z + 1u, laps = 0u;  // which the compiler cannot know
    while (laps < two) laps++;
    if (laps != 2u) status[{{ words.CUT_SHORT.value }}] = 1;
}

// Counts a negative index from the end, and replaces one out of range by 0.
int checked_index(int index, int limit, bool used) {
    int position = index < 0 ? index + limit : index;
    if (uint(position) < uint(limit)) return position;
    if (used) {
        status[{{ words.BAD_INDEX.value }}] = 1;
        status[{{ words.INDEX.value }}] = index;
        status[{{ words.LIMIT.value }}] = limit;
    }
    return 0;
}

int checked_index(uint index, int limit, bool used) {
    return checked_index(int(min(index, uint(INT_MAX))), limit, used);
}

#ifdef HAS_INT64
int checked_index(int64_t index, int limit, bool used) {
    ivec2 words = ivec2(to_bits_int64(index));
    int saturated = words.y < 0 ? ~INT_MAX : INT_MAX;
    return checked_index(words.y == words.x >> 31 ? words.x : saturated, limit, used);
}

int checked_index(uint64_t index, int limit, bool used) {
    uvec2 words = to_bits_uint64(index);
    return checked_index(words.y == 0u ? words.x : uint(INT_MAX), limit, used);
}
#endif
