// 64-bit integers: the device's own, or else pairs of words, the low one first.
// Comparing for equality, bitwise operators and narrowing are written the same way for both.
{% if capabilities.int64 %}
#define UNWIDENED(T) T widened(T x) { return x; }
UNWIDENED(bool) UNWIDENED(uint) UNWIDENED(float) UNWIDENED(int64_t) UNWIDENED(uint64_t)
#ifdef HAS_FLOAT64
UNWIDENED(double)
#endif
// By its words, because lavapipe 22 can lose the sign in a conversion.
int64_t widened(int x) { return packInt2x32(ivec2(x, x >> 31)); }
#define to_float(x) float(x)
#define to_double(x) double(x)

int64_t from_bits_int64(uvec2 bits) { return int64_t(packUint2x32(bits)); }
uint64_t from_bits_uint64(uvec2 bits) { return packUint2x32(bits); }
uvec2 to_bits_int64(int64_t x) { return unpackUint2x32(uint64_t(x)); }
uvec2 to_bits_uint64(uint64_t x) { return unpackUint2x32(x); }

#define op_add(a, b) ((a) + (b))
#define op_sub(a, b) ((a) - (b))
#define op_mul(a, b) ((a) * (b))
#define op_neg(x) (-(x))
#define op_less(a, b) ((a) < (b))
#define op_less_equal(a, b) ((a) <= (b))
INTEGER_FUNCTIONS(int64_t, uint64_t)
INTEGER_FUNCTIONS(uint64_t, uint64_t)
{% else %}
#define int64_t ivec2
#define uint64_t uvec2
#define from_bits_int64(bits) ivec2(bits)
#define from_bits_uint64(bits) uvec2(bits)
#define to_bits_int64(x) uvec2(x)
#define to_bits_uint64(x) uvec2(x)

const float WORD = 4294967296.0;

#define PAIR_FUNCTIONS(T) \
    T widened(T x) { return x; } \
    bool op_less(T a, T b) { return a.y != b.y ? a.y < b.y : uint(a.x) < uint(b.x); } \
    bool op_less_equal(T a, T b) { return !op_less(b, a); } \
    T op_min(T a, T b) { return op_less(a, b) ? a : b; } \
    T op_max(T a, T b) { return op_less(a, b) ? b : a; } \
    T op_add(T a, T b) { return a + b + T(0, uint(a.x + b.x) < uint(a.x)); } \
    T op_neg(T x) { return op_add(~x, T(1, 0)); } \
    T op_sub(T a, T b) { return op_add(a, op_neg(b)); } \
    T op_abs(T x) { return op_less(x, T(0)) ? op_neg(x) : x; } \
    T op_mul(T a, T b) { \
        uint high, low; \
        umulExtended(uint(a.x), uint(b.x), high, low); \
        return T(low, high + uint(a.x * b.y + a.y * b.x)); \
    }

PAIR_FUNCTIONS(ivec2)
PAIR_FUNCTIONS(uvec2)

ivec2 widened(bool x) { return ivec2(x, 0); }
ivec2 widened(int x) { return ivec2(x, x >> 31); }
ivec2 widened(uint x) { return ivec2(x, 0); }

#define WIDENED_FLOAT(F) \
    ivec2 widened(F x) { \
        F high = floor(abs(x) * (1.0 / WORD)); \
        ivec2 magnitude = ivec2(uint(abs(x) - high * WORD), uint(high)); \
        return x < 0 ? op_neg(magnitude) : magnitude; \
    }

WIDENED_FLOAT(float)

// Rounds once: the bits that do not fit in a word only decide ties.
float to_float(uvec2 x) {
    if (x.y == 0u) return float(x.x);
    int spare = 31 - findMSB(x.y);
    uint top = (x.y << spare) | (x.x >> 1 >> (31 - spare));
    return ldexp(float(top | uint(x.x << spare != 0u)), 32 - spare);
}

float to_float(ivec2 x) { return (x.y < 0 ? -1.0 : 1.0) * to_float(uvec2(op_abs(x))); }

#ifdef HAS_FLOAT64
WIDENED_FLOAT(double)
#define to_double(pair) (double((pair).y) * WORD + double(uint((pair).x)))
#endif
{% endif %}
