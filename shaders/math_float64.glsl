// Exponentials and logarithms in float64. GLSL has them in float32 alone.

const double LN2_HIGH = 0.693147180369123816490lf;  // its product with an exponent is exact
const double LN2_LOW = 1.90821492927058770002e-10lf;

double power_of_two(int exponent) {
    const int BIAS = 1023, HIGH_FRACTION_BITS = 20;
    return packDouble2x32(uvec2(0, (exponent + BIAS) << HIGH_FRACTION_BITS));
}

// exp(x) - 1 for |x| up to ln(2) / 2, by its series.
double small_expm1(double x) {
    const int TERMS = 14;
    double sum = 1.0;
    [[unroll]] for (int n = TERMS; n > 1; n--) sum = 1.0 + sum * x * (1.0lf / n);
    return sum * x;
}

double op_exp(double x) {
    const double SATURATED = 800.0;  // gives 0 or infinity
    double bounded = clamp(x, -SATURATED, SATURATED);
    double halvings = roundEven(bounded / LN2_HIGH);
    precise double rest = bounded - halvings * LN2_HIGH - halvings * LN2_LOW;
    int exponent = int(halvings);  // applied in two steps, as it may be out of range
    precise double partly = (1.0 + small_expm1(rest)) * power_of_two(exponent / 2);
    precise double result = partly * power_of_two(exponent - exponent / 2);
    return isnan(x) ? x : result;
}

double op_expm1(double x) {
    return abs(x) < 0.5 * LN2_HIGH ? small_expm1(x) : op_exp(x) - 1.0;
}

// log(1 + x) for 1 + x between sqrt(1/2) and sqrt(2), by the series of 2 atanh(x / (x + 2)).
double small_log1p(double x) {
    const int HIGHEST_POWER = 23;
    double s = x / (x + 2.0), sum = 0.0;
    [[unroll]] for (int n = HIGHEST_POWER; n > 0; n -= 2) sum = sum * s * s + 2.0lf / n;
    return sum * s;
}

double op_log(double x) {
    const double SQRT_HALF = 0.7071067811865476lf, TINY = 1e-300lf;
    const int BOOST = 64;  // makes a subnormal number normal
    int boost = x < TINY ? BOOST : 0, exponent;
    double significand = frexp(x * power_of_two(boost), exponent);
    int shift = int(significand < SQRT_HALF);
    double doublings = exponent - boost - shift;
    double rest = small_log1p(significand * power_of_two(shift) - 1.0);
    if (isnan(x) || x < 0.0) return double(NAN);
    if (x == 0.0) return -double(INFINITY);
    return isinf(x) ? x : doublings * LN2_HIGH + (doublings * LN2_LOW + rest);
}

double op_log1p(double x) {
    return abs(x) < 0.25 ? small_log1p(x) : op_log(1.0 + x);
}

double op_sigmoid(double x) { return 1.0 / (1.0 + op_exp(-x)); }

double op_tanh(double x) {
    double shrunk = op_expm1(-2.0 * abs(x));
    return (x < 0.0 ? shrunk : -shrunk) / (shrunk + 2.0);
}
