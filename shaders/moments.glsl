// Moments are a count, a mean and the sum of squared deviations from it. Merging them subtracts
// nothing but means (Chan, Golub and LeVeque), so a large mean costs no digits of the variance.
vec3 merge_moments(vec3 a, vec3 b) {
    float count = a.x + b.x;
    float gap = b.y - a.y;
    float shift = gap * (b.x / max(count, 1.0));
    return vec3(count, a.y + shift, a.z + b.z + (gap * a.x) * shift);
}

// Welford's update, for a value that is `added` once or not at all to so many `before` it.
vec3 with_value(vec3 moments, float before, float added, float value) {
    float gap = value - moments.y, share = added / (before + 1.0);
    return vec3(before + added, moments.y + gap * share, moments.z + gap * (before * share) * gap);
}

// In memory, they are padded to a vector.
float[4] to_words(vec3 moments) { return float[4](moments.x, moments.y, moments.z, 0.0); }

vec3 from_words(float words[4]) { return vec3(words[0], words[1], words[2]); }

{% for join in joins | default([]) %}
// The mean, the variance and the scale.
vec3 planes_of{{ loop.index0 }}(vec3 moments) {
    float variance = moments.z / moments.x{{ "" if join.is_centred else " + moments.y * moments.y" }};
    return vec3(moments.y, variance, 1.0 / sqrt(variance + {{ join.epsilon }}));
}

// The squared error that rounding leaves a row with, as `row_errors` in precision.py gives it.
float rounding_error{{ loop.index0 }}(vec3 planes) {
    vec2 errors = vec2({{ "planes.x" if join.is_centred else 0 }}, {{ join.smallest_normal }}) * planes.z;
    return dot(errors, errors) / {{ join.max_offset ** 2 }}.0;
}

{% endfor %}
