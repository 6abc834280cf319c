// The scalar functions. GLSL's own are often undefined at the edges, or inexact near zero.

#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)
const int INT_MAX = 0x7FFFFFFF;
const float PI = 3.14159265358979;
const float LN2 = 0.693147180559945;

// Index arithmetic. Divisors are positive; the unsigned forms are quicker.
int quotient(int a, int b) { return int(uint(a) / uint(b)); }
int remainder(int a, int b) { return int(uint(a) % uint(b)); }
int signed_quotient(int a, int b) { return a < 0 ? ~quotient(~a, b) : quotient(a, b); }
int signed_remainder(int a, int b) { return a - b * signed_quotient(a, b); }

// On the bits, because a driver may assume that arithmetic has no NaN or infinity.
bool op_isnan(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) > 0x7F800000u; }
bool op_isinf(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) == 0x7F800000u; }

{% if not capabilities.exp_is_total %}
// Vulkan lets these give anything for NaN and infinity, and this device makes use of that.
float total_exp2(float x) {
    return op_isnan(x) ? x : x >= 128.0 ? INFINITY : x < -126.0 ? 0.0 : exp2(x);
}
float total_exp(float x) { return total_exp2(x * (1.0 / LN2)); }
float total_log(float x) { return op_isnan(x) || op_isinf(x) ? abs(x) : log(x); }
#define exp2 total_exp2
#define exp total_exp
#define log total_log

{% endif %}
// Just x, as every grid is flat. But the compiler cannot tell, so it folds nothing that uses it.
float op_hidden(float x) { return uintBitsToFloat(floatBitsToUint(x) | gl_WorkGroupID.z); }

// A code of a quantised word. Converting an integer runs at a fraction of the speed of adding, so
// the code becomes mantissa bits under the exponent at which its lowest is worth 1.
float op_code(uint word, int number, int bits) {
{% if capabilities.architecture == "apple" %}
    // Except that in Metal, a `precise` subtraction becomes the call of an unoptimised function.
    return float(word >> (number * bits) & ((1u << bits) - 1u));
{% else %}
    const int MANTISSA_BITS = 23, EXPONENT_BIAS = 127, HALF_WORD = 16;
    uint half_word = number * bits < HALF_WORD ? word : word >> HALF_WORD;
    int shift = remainder(number * bits, HALF_WORD);
    uint offset = uint(EXPONENT_BIAS + MANTISSA_BITS - shift) << MANTISSA_BITS;
    uint mantissa = half_word & (((1u << bits) - 1u) << shift);
    precise float code = uintBitsToFloat(offset | mantissa) - uintBitsToFloat(offset);
    return code;
{% endif %}
}

float with_sign_of(float magnitude, float x) {
    return uintBitsToFloat(floatBitsToUint(magnitude) | (floatBitsToUint(x) & 0x80000000u));
}

#define FLOAT_FUNCTIONS(T) \
    T op_abs(T x) { return abs(x); } \
    T op_sign(T x) { return op_isnan(x) ? x : sign(x); } \
    T op_div(T a, T b) { return a / b; } \
    T op_min(T a, T b) { return isnan(a) ? a : isnan(b) ? b : min(a, b); } \
    T op_max(T a, T b) { return isnan(a) ? a : isnan(b) ? b : max(a, b); } \
    T op_fmod(T a, T b) { \
        if (op_isnan(a) || op_isnan(b) || op_isinf(a) || b == 0) return T(NAN); \
        /* Long division, in which every subtraction is exact. */ \
        T rest = abs(a), step = abs(b); \
        while (step <= 0.5 * rest) step *= 2; \
        for (; step >= abs(b) && !op_isinf(b); step *= 0.5) { \
            if (rest >= step) rest -= step; \
        } \
        return a < 0 ? -rest : rest; \
    } \
    T op_mod(T a, T b) { \
        T rest = op_fmod(a, b); \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest; \
    }

// T is an integer type and U its unsigned twin. Division by zero gives zero.
#define INTEGER_FUNCTIONS(T, U) \
    T op_abs(T x) { return x < T(0) ? -x : x; } \
    T op_sign(T x) { return T(x > T(0)) - T(x < T(0)); } \
    T op_min(T a, T b) { return min(a, b); } \
    T op_max(T a, T b) { return max(a, b); } \
    T op_div(T a, T b) { \
        T magnitude = b == T(0) ? T(0) : T(U(op_abs(a)) / U(op_abs(b))); \
        return (a < T(0)) != (b < T(0)) ? -magnitude : magnitude; \
    } \
    T op_fmod(T a, T b) { return b == T(0) ? T(0) : a - b * op_div(a, b); } \
    T op_mod(T a, T b) { \
        T rest = op_fmod(a, b); \
        return rest != T(0) && (rest < T(0)) != (b < T(0)) ? rest + b : rest; \
    } \
    T op_pow(T base, T exponent) { \
        if (exponent < T(0) && op_abs(base) != T(1)) return T(0); \
        T power = T(1); \
        for (U rest = U(op_abs(exponent)); rest != U(0); rest >>= 1) { \
            if ((rest & U(1)) != U(0)) power *= base; \
            base *= base; \
        } \
        return power; \
    } \
    T op_shift_left(T x, T count, int width) { return U(count) < U(width) ? x << count : T(0); } \
    T op_shift_right(T x, T count, int width) { \
        return U(count) < U(width) ? x >> count : -T(x < T(0)); \
    }

FLOAT_FUNCTIONS(float)
INTEGER_FUNCTIONS(int, uint)
INTEGER_FUNCTIONS(uint, uint)
#ifdef HAS_FLOAT64
bool op_isnan(double x) { return isnan(x); }
bool op_isinf(double x) { return isinf(x); }
double op_hidden(double x) { return from_bits_float64(to_bits_float64(x) | gl_WorkGroupID.z); }
FLOAT_FUNCTIONS(double)
double op_exact_div(double a, double b) { return a / b; }
#endif

// Division may be 2.5 ULP off. The remainder of the significands, in integers, corrects that.
float op_exact_div(float a, float b) {
    const int FRACTION = 23, LEADING_ONE = 1 << FRACTION, BIAS = 127, MAX_EXPONENT = 254;
    ivec2 bits = floatBitsToInt(vec2(a, b)) & INT_MAX;
    ivec2 exponents = bits >> FRACTION;
    int dividend = bits.x & (LEADING_ONE - 1) | LEADING_ONE;
    int divisor = bits.y & (LEADING_ONE - 1) | LEADING_ONE;
    int shift = int(dividend < divisor);  // brings the quotient to between 1 and 2
    int estimate = int(float(dividend << shift) / float(divisor) * LEADING_ONE);
    int rest = (dividend << (FRACTION + shift)) - estimate * divisor;  // the high bits cancel
    int significand = estimate + signed_quotient(2 * rest + divisor, 2 * divisor);

    ivec3 all_exponents = ivec3(exponents, exponents.x - exponents.y - shift + BIAS);
    bool is_normal = clamp(all_exponents, 1, MAX_EXPONENT) == all_exponents;
    float magnitude = intBitsToFloat((all_exponents.z << FRACTION) + significand - LEADING_ONE);
    return !is_normal ? a / b : (a < 0.0) != (b < 0.0) ? -magnitude : magnitude;
}

// The sum of a small float and this has the nearest integer in its lowest bits. That is several
// times as quick as rounding and converting, and quantised layers do little else for each result.
const float ROUNDER = 1.5 * 8388608.0;

int rounded_to_int(float x) {
    precise float sum = x + ROUNDER;
    return floatBitsToInt(sum) - floatBitsToInt(ROUNDER);
}

int op_nearest(float x, float low) { return rounded_to_int(clamp(x, low, low + 255.0)); }

// As of op_exact_div(a, b), whose last bit matters only next to a multiple of one half. That
// multiple times either half of b's bits is exact, and so is the remainder that they leave.
int op_nearest_quotient(float a, float b, float low) {
    const float LEAST = 1.17549435e-38;
    // The inverse of a huge divisor would be subnormal, so both sides are made smaller.
    float shrink = abs(b) > 1e30 ? 1.0 / 65536.0 : 1.0;
    float divisor = max(abs(b) * shrink, LEAST), inverse = 1.0 / divisor;
    float upper = uintBitsToFloat(floatBitsToUint(divisor) & 0xFFFFF000u), lower = divisor - upper;
    float dividend = clamp(a * (b < 0.0 ? -shrink : shrink), low * divisor, (low + 255.0) * divisor);
    precise float near = fma(dividend, inverse, 0.5 * ROUNDER) - 0.5 * ROUNDER;
    precise float rest = fma(-near, lower, fma(-near, upper, dividend));
    precise float exact = fma(rest, inverse, near);
    return rounded_to_int(exact);
}

float round_to_bfloat16(float x) { return from_bits_bfloat16(to_bits_bfloat16(x)); }
float op_limbs(uint high, uint low) { return from_bits_bfloat16(high) + from_bits_bfloat16(low); }

// By arithmetic, because drivers drop a conversion to half and back, or truncate in it.
float round_to_float16(float x) {
    const float SMALLEST_NORMAL = 1.0 / 16384.0, LARGEST = 65504.0;
    // Adding a number with 13 more bits in front pushes those that half lacks off the end.
    float power = uintBitsToFloat(floatBitsToUint(x) & 0x7F800000u);
    float front = clamp(power, SMALLEST_NORMAL, 65536.0) * 8192.0;
    precise float rounded = (abs(x) + front) - front;
    return with_sign_of(rounded > LARGEST ? INFINITY : rounded, x);
}

float op_exp(float x) { return exp(x); }
float op_sigmoid(float x) { return 1.0 / (1.0 + exp(-x)); }

// 2 atanh(s) for |s| up to 1/3, by its series.
float twice_atanh(float s) {
    float square = s * s;
    float sum = 1.0 / 13.0;
    [[unroll]] for (int odd = 11; odd >= 1; odd -= 2) sum = sum * square + 1.0 / odd;
    return 2.0 * s * sum;
}

float op_log(float x) {
    // Near 1, Vulkan bounds only the absolute error of log.
    if (x > 0.5 && x < 2.0) return twice_atanh((x - 1.0) / (x + 1.0));
    if (x == 0.0) return -INFINITY;
    return x < 0.0 ? NAN : log(x);
}

float op_log1p(float x) {
    return x > -0.5 && x < 1.0 ? twice_atanh(x / (x + 2.0)) : op_log(1.0 + x);
}

float op_expm1(float x) {
    float series = 1.0;
    [[unroll]] for (int n = 8; n >= 2; n--) series = 1.0 + series * x * (1.0 / n);
    return abs(x) < 0.5 ? x * series : exp(x) - 1.0;
}

float op_tanh(float x) {
    float shrunk = op_expm1(-2.0 * abs(x));
    return with_sign_of(abs(shrunk / (shrunk + 2.0)), x);
}

float op_cosh(float x) {
    float root = exp(0.5 * abs(x));  // e^x itself overflows before cosh does
    precise float half_power = (0.5 * root) * root;
    return half_power + 0.25 / half_power;
}

float op_sinh(float x) {
    float grown = op_expm1(abs(x));
    return with_sign_of(abs(x) > 10.0 ? op_cosh(x) : 0.5 * (grown + grown / (grown + 1.0)), x);
}

// Beyond this, x * x + 1 is x * x.
const float HUGE = 4096.0;

float op_asinh(float x) {
    float a = abs(x);
    float small = op_log1p(a + a * a / (1.0 + sqrt(1.0 + a * a)));
    return with_sign_of(a > HUGE ? log(a) + LN2 : small, x);
}

float op_acosh(float x) {
    float above = x - 1.0;
    if (above < 0.0) return NAN;
    return x > HUGE ? log(x) + LN2 : op_log1p(above + sqrt(above * (x + 1.0)));
}

float op_atanh(float x) {
    float a = abs(x);
    if (a >= 1.0) return a > 1.0 ? NAN : with_sign_of(INFINITY, x);
    return with_sign_of(0.5 * op_log1p(2.0 * a / (1.0 - a)), x);
}

// 1 - erf(|x|), to a float's absolute precision.
float erf_tail(float x) {
    // A minimax fit of -log2(erfc(a)) / a up to 4, highest power first. It keeps rising after that.
    const float FIT[8] = {
        4.53585189e-05, -0.000445506543, 0.0014894368, 0.000774639305,
        -0.0282536908, 0.14848162, 0.918416392, 1.62790859};
    float fit = FIT[0];
    [[unroll]] for (int i = 1; i < FIT.length(); i++) fit = fit * abs(x) + FIT[i];
    return exp2(-abs(x) * fit);
}

float op_erf_plus_one(float x) {
    float tail = erf_tail(x);
    return x < 0.0 ? tail : 2.0 - tail;
}

float op_erf(float x) {
    // Near zero the subtraction would cancel, and the series is short.
    float series = 1.12837917 * x * (1.0 - x * x * (1.0 / 3.0 - x * x * 0.1));
    return abs(x) >= 0.15 ? with_sign_of(1.0 - erf_tail(x), x) : series;
}

float op_pow(float base, float exponent) {
    if (exponent == 0.0 || base == 1.0) return 1.0;
    if (op_isnan(base) || op_isnan(exponent)) return NAN;
    bool whole = floor(exponent) == exponent;
    if (base < 0.0 && !whole && !op_isinf(base)) return NAN;
    float magnitude = abs(base) == 1.0 ? 1.0 : exp(exponent * op_log(abs(base)));
    if (whole && abs(exponent) <= 32.0) {  // by squaring, which is exact where it can be
        float factor = exponent < 0.0 ? 1.0 / abs(base) : abs(base);
        magnitude = 1.0;
        [[unroll]] for (int bit = 0; bit < 6; bit++) {
            if (bitfieldExtract(uint(abs(exponent)), bit, 1) != 0u) magnitude *= factor;
            factor *= factor;
        }
    }
    bool odd = whole && fract(0.5 * exponent) == 0.5;
    return odd ? with_sign_of(magnitude, base) : magnitude;
}

// A whole number of quarter turns and an angle, which together point the same way as x.
// The significand is multiplied by only those bits of 2 / pi that matter at its exponent.
vec2 reduced_huge_angle(float x) {
    const uint TWO_OVER_PI[8] = {
        0u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u,
        0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu};
    const float TWO_TO_THE_24 = 16777216.0;
    int exponent;
    uint significand = uint(frexp(abs(x), exponent) * TWO_TO_THE_24);
    int first = clamp(exponent + 6, 0, 134), shift = first % 32;  // the bit that is worth 2 turns
    uint carry = 0u, words[3];
    [[unroll]] for (int i = 2; i >= 0; i--) {
        int word = first / 32 + i;
        uint bits = TWO_OVER_PI[word] << shift | TWO_OVER_PI[word + 1] >> 1 >> (31 - shift);
        uint high, low;
        umulExtended(significand, bits, high, low);
        words[i] = low + carry;
        carry = high + uint(words[i] < low);
    }
    uint turns = (words[0] + (1u << 29)) >> 30;
    int coarse = int(words[0] - (turns << 30)) + int(words[1] >> 31);
    float fraction = ldexp(float(coarse) + ldexp(float(int(words[1])), -32), -30);
    return sign(x) * vec2(turns, fraction * (PI / 2.0));
}

// The sine of x plus some quarter turns. Vulkan's is inexact near zero and unbounded past pi.
float shifted_sine(float x, int quarter_turns) {
    // A quarter turn in parts so short that their products with up to 2^16 are exact.
    const float PARTS[5] = {
        1.5703125, 0.000484466552734375, -6.407499313354492e-07,
        9.89530235528946e-10, 2.56334415e-12};
    float turns = roundEven(x * (2.0 / PI));
    const float EXACT_TURNS = 65536.0;
    float coarse = roundEven(turns / EXACT_TURNS) * EXACT_TURNS;
    precise float rest = x;
    [[unroll]] for (int i = 0; i < PARTS.length(); i++) {
        rest = rest - coarse * PARTS[i];
        rest = rest - (turns - coarse) * PARTS[i];
    }
    const float HUGE_ANGLE = 4194304.0;  // from here on, `turns` may be off by one
    vec2 reduced = abs(x) < HUGE_ANGLE ? vec2(turns - coarse, rest) : reduced_huge_angle(x);
    float angle = reduced.y;
    int quadrant = int(reduced.x) + quarter_turns;
    bool cosine = (quadrant & 1) != 0;
    float series = 1.0;
    [[unroll]] for (int n = 12; n >= 2; n -= 2) {
        series = 1.0 - series * angle * angle
            * (cosine ? 1.0 / (n * (n - 1)) : 1.0 / (n * (n + 1)));
    }
    float value = cosine ? series : series * angle;
    if (op_isnan(x) || op_isinf(x)) return NAN;
    return (quadrant & 2) != 0 ? -value : value;
}

float op_sin(float x) { return shifted_sine(x, 0); }
float op_cos(float x) { return shifted_sine(x, 1); }
float op_tan(float x) { return op_sin(x) / op_cos(x); }

float op_atan(float x) {
    float a = abs(x) > 1.0 ? 1.0 / abs(x) : abs(x);
    float half_angle = a / (1.0 + sqrt(1.0 + a * a));  // its tangent, at most 0.42
    float series = 1.0 / 17.0;
    [[unroll]] for (int odd = 15; odd >= 1; odd -= 2) {
        series = 1.0 / odd - series * half_angle * half_angle;
    }
    float angle = 2.0 * half_angle * series;
    return with_sign_of(abs(x) > 1.0 ? PI / 2.0 - angle : angle, x);
}

float op_asin(float x) {
    return abs(x) > 1.0 ? NAN : 2.0 * op_atan(x / (1.0 + sqrt((1.0 - x) * (1.0 + x))));
}

float op_acos(float x) {
    if (x == -1.0) return PI;
    return abs(x) > 1.0 ? NAN : 2.0 * op_atan(sqrt((1.0 - x) / (1.0 + x)));
}
