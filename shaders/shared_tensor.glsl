{# As `buffers.glsl`, for float32 in shared memory. #}
{% set name = buffer.name %}
shared uvec4 {{ name }}[{{ buffer.storage.nbytes // 16 }}];

{% for lanes in buffer.loads | sort %}
{% if lanes > 1 %}
uvec4 fetch{{ lanes }}_{{ name }}(int index, bool inside, uvec4 bits) {
    return inside ? {{ name }}[index] : bits;
}
{% else %}
uint fetch1_{{ name }}(int index, bool inside) {
    return inside ? {{ name }}[quotient(index, 4)][remainder(index, 4)] : 0u;
}
{% endif %}

{% endfor %}
void store1_{{ name }}(int index, float value, bool inside) {
    if (inside) {{ name }}[quotient(index, 4)][remainder(index, 4)] = floatBitsToUint(value);
}

{% for lanes in buffer.stores | sort if lanes > 1 %}
void store{{ lanes }}_{{ name }}(int index, float values[{{ lanes }}], bool inside) {
    [[unroll]] for (int lane = 0; lane < {{ lanes }}; lane++) {
        store1_{{ name }}(4 * index + lane, values[lane], inside);
    }
}

{% endfor %}
