{# The loads and stores of one buffer. A chunk is what one instruction moves, as 32-bit words. #}
{% set name = buffer.name %}
{% set dtype = buffer.storage.dtype.name %}
{% set bytes = buffer.storage.dtype.itemsize %}
{% set per_word = 4 // bytes %}
{% set chunk_types = {1: "uint8_t", 2: "uint16_t", 4: "uint", 8: "uvec2", 16: "uvec4"} %}
{% macro declare(view, chunk_bytes, qualifier) %}
{% for part in range(buffer.parts) %}
layout(binding = {{ buffer.first_binding + part }}) {{ qualifier }} buffer Block_{{ view }}_{{ part }} {
    {{ chunk_types[chunk_bytes] }} {{ view }}_{{ part }}[];
};
{% endfor %}
{% endmacro %}
{# Runs a statement on chunk `index` if `inside`, in whichever binding holds it. #}
{% macro access(view, chunk_bytes, statement) %}
{% if buffer.parts == 1 %}
    if (inside) {{ statement.format(view ~ "_0[index]") }};
{% else %}
    const int PER_PART = {{ part_bytes // chunk_bytes }};
{% for part in range(buffer.parts) %}
    if (inside && index / PER_PART == {{ part }}) {{ statement.format(view ~ "_" ~ part ~ "[index % PER_PART]") }};
{% endfor %}
{% endif %}
{% endmacro %}
{% for lanes in (buffer.loads.union(buffer.edge_loads)) | sort %}
{% set chunk = buffer.chunk(lanes) %}
{% set chunk_bytes = [chunk * bytes, 4] | max %}
{% set view = name ~ "_by" ~ lanes %}
{{ declare(view, chunk_bytes, "readonly") }}
{{ chunk_types[chunk_bytes] }} fetch{{ lanes }}_{{ name }}(int index, bool inside) {
    {{ chunk_types[chunk_bytes] }} bits = {{ chunk_types[chunk_bytes] }}(0);
{{ access(view, chunk_bytes, "bits = {}") }}    return bits;
}

{% if lanes == 1 %}
{{ type }} load1_{{ name }}(int index, bool inside) {
{% if per_word > 1 %}
    uint word = fetch1_{{ name }}(quotient(index, {{ per_word }}), inside);
    return from_bits_{{ dtype }}(word >> ({{ 8 * bytes }} * remainder(index, {{ per_word }})));
{% else %}
    return from_bits_{{ dtype }}(fetch1_{{ name }}(index, inside));
{% endif %}
}

{% else %}
{% for edge in [false, true] if lanes in (buffer.edge_loads if edge else buffer.loads) %}
{{ type }}[{{ lanes }}] load{{ lanes }}_{{ "edge_" if edge }}{{ name }}(int index, bool inside) {
    {{ type }}[{{ lanes }}] values;
    [[unroll]] for (int chunk = 0; chunk < {{ lanes // chunk }}; chunk++) {
{% if edge %}
        bool exists = uint(index + chunk) < uint({{ size(buffer.storage.nbytes) }}) / {{ chunk_bytes }}u;
{% endif %}
        {{ chunk_types[chunk_bytes] }} bits = fetch{{ lanes }}_{{ name }}(index + chunk, inside{{ " && exists" if edge }});
        [[unroll]] for (int i = 0; i < {{ chunk }}; i++) {
            uint word = bits{{ "[i / %d]" % per_word if chunk_bytes > 4 }};
{% if dtype == "float16" %}
            values[chunk * {{ chunk }} + i] = unpackHalf2x16(word)[i % 2];
{% else %}
            values[chunk * {{ chunk }} + i] = from_bits_{{ dtype }}(word >> ({{ 8 * bytes }} * (i % {{ per_word }})));
{% endif %}
        }
    }
    return values;
}

{% endfor %}
{% endif %}
{% endfor %}
{% for lanes in buffer.stores | sort %}
{% set chunk = buffer.chunk(lanes) %}
{% set chunk_type = chunk_types[chunk * bytes] %}
{% set view = name ~ "_to" ~ lanes %}
{{ declare(view, chunk * bytes, "writeonly") }}
{% if lanes == 1 %}
void store1_{{ name }}(int index, {{ type }} value, bool inside) {
{{ access(view, bytes, "{} = " ~ chunk_type ~ "(to_bits_" ~ dtype ~ "(value))") }}}

{% else %}
void put{{ lanes }}_{{ name }}(int index, {{ chunk_type }} bits, bool inside) {
{{ access(view, chunk * bytes, "{} = bits") }}}

void store{{ lanes }}_{{ name }}(int index, {{ type }} values[{{ lanes }}], bool inside) {
    [[unroll]] for (int chunk = 0; chunk < {{ lanes // chunk }}; chunk++) {
        uvec4 words = uvec4(0);
{% if dtype == "float16" %}
        [[unroll]] for (int i = 0; i < {{ chunk // 2 }}; i++) {
            words[i] = packHalf2x16(vec2(values[2 * i], values[2 * i + 1]));
        }
{% else %}
        [[unroll]] for (int i = 0; i < {{ chunk }}; i++) {
            uint bits = to_bits_{{ dtype }}(values[chunk * {{ chunk }} + i]);
            words[i / {{ per_word }}] |= bits << ({{ 8 * bytes }} * (i % {{ per_word }}));
        }
{% endif %}
        put{{ lanes }}_{{ name }}(index + chunk, {{ chunk_type }}(words), inside);
    }
}

{% endif %}
{% endfor %}
