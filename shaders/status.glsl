// Reporting to the host, which looks at these words after the run.
layout(binding = {{ status.first_binding }}) buffer Status { int status[]; };

// From here on, rounding to half precision gives infinity.
const float HALF_LIMIT = 65520.0;
// Below this, it loses digits.
const float SMALLEST_NORMAL_HALF = 1.0 / 16384.0;

// Orders finite numbers by magnitude, with infinity and NaN wrapped around to below them all.
uint finite_rank(float x) {
    const uint EXPONENT_STEP = 1u << 24;
    return 2u * floatBitsToUint(x) + EXPONENT_STEP;
}

// For each tensor that a thread rounds to half, the largest value so far. It is reported at the
// end, so that no branch keeps loads from overlapping. A flag would make each check wait much
// longer for the one before.
{% for peak in peaks %}
{{ peak.type }} {{ peak.name }} = {{ peak.type }}(0);
{% endfor %}

void raise_peak(inout uint peak, float x, bool used) {
    peak = max(peak, used ? finite_rank(x) : 0u);
}

// For what cannot overflow, a vector's sum is near enough, and GPUs add faster than they compare.
void raise_peak(inout float peak, float x, bool used) { peak += used ? abs(x) : 0.0; }

void report_overflow(uint peak) {
    if (peak >= finite_rank(HALF_LIMIT)) status[{{ words.OVERFLOW.value }}] = 1;
}

// Small numbers beside larger ones are only rounded, and trained networks have many of them, such
// as dead channels. So a thread reports only if none of its neighbours has a normal one either.
void report_underflow(uint peak) {
    bool is_normal = peak >= finite_rank(SMALLEST_NORMAL_HALF);
{% if capabilities.subgroup_size %}
    is_normal = subgroupAny(is_normal);
{% endif %}
    if (!is_normal && peak > finite_rank(0.0)) status[{{ words.UNDERFLOW.value }}] = 1;
}

void report_underflow(float peak) { report_underflow(finite_rank(min(peak, 1.0))); }

void report_magnified(bool is_magnified) {
    if (is_magnified) status[{{ words.MAGNIFIED.value }}] = 1;
}

bool not_finite = false;

float op_expect_finite(float x) {
    not_finite = any(bvec2(not_finite, (floatBitsToUint(x) & 0x7F800000u) == 0x7F800000u));
    return x;
}

bool op_expect_unpadded(bool is_unpadded) {
    if (!is_unpadded) status[{{ words.PADDED.value }}] = 1;
    return is_unpadded;
}

void report_values() {
{% for peak in peaks if peak.overflow %}
    report_overflow({{ peak.name }});
{% endfor %}
{% for peak in peaks if peak.underflow %}
    report_underflow({{ peak.name }});
{% endfor %}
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
