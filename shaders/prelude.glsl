{# What every shader starts with. #}
#version 450
#extension GL_EXT_control_flow_attributes : require
{% if capabilities.narrow_storage %}
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
{% endif %}
{% if capabilities.float16 %}
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
{% endif %}
{% if "int64_t" in types or "uint64_t" in types %}
{% if capabilities.int64 %}
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
{% endif %}
#define HAS_INT64
{% endif %}
{% if "double" in types %}
#define HAS_FLOAT64
{% endif %}
{% if subgroup %}
#extension GL_KHR_shader_subgroup_shuffle : require
{% endif %}
{% if reach %}
#extension GL_KHR_shader_subgroup_arithmetic : require
{% endif %}
{% if subgroup or (status and capabilities.subgroup_size) %}
#extension GL_KHR_shader_subgroup_vote : require
{% endif %}
{% if split_k | default or matrix_type | default %}
#extension GL_KHR_memory_scope_semantics : require
#pragma use_vulkan_memory_model
{% endif %}
{% if matrix_type | default %}
#extension GL_KHR_cooperative_matrix : require
{% if matrix_type == "int8_t" %}
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
{% elif matrix_type == "bfloat16_t" %}
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_spirv_intrinsics : require
{% endif %}
{% endif %}
{% if capabilities.keeps_nan %}
#extension GL_EXT_spirv_intrinsics : require
// SignedZeroInfNanPreserve, as a capability and as the execution mode of 32-bit floats.
spirv_execution_mode(capabilities = [4466], 4461, 32);
{% endif %}

const int THREADS = {{ threads }};
layout(local_size_x = THREADS) in;

{% if subgroup %}
const int SUBGROUP = {{ subgroup }};
#define THREAD int(gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
{% else %}
const int SUBGROUP = 1;
#define THREAD int(gl_LocalInvocationID.x)
{% endif %}
{% if groups %}
// There are too many workgroups for one row of the grid, and its last row may have spares.
#define GROUP (int(gl_WorkGroupID.y) * {{ grid_columns }} + int(gl_WorkGroupID.x))
{% else %}
#define GROUP int(gl_WorkGroupID.x)
{% endif %}

{% if constants %}
layout(push_constant) uniform Constants {
{% for name in constants %}
    int {{ name }};
{% endfor %}
};
{% endif %}

{% if live %}
// Sizes that change at every call. Their push constants say where they are.
layout(binding = {{ sizes.first_binding }})
restrict {{ "readonly" if capabilities.access_qualifiers else "" }} buffer Sizes { int sizes[]; };
{% for name in live %}
int live_{{ name }};
{% endfor %}

{% endif %}
{% include "bits.glsl" %}
{% include "math.glsl" %}
{% if matrix_type | default == "float16_t" %}
{% include "nibbles.glsl" %}
{% endif %}
{% if "int64_t" in types or "uint64_t" in types %}
{% include "int64.glsl" %}
{% endif %}
{% if "double" in types %}
{% include "math_float64.glsl" %}
{% endif %}
{% if reach %}
{% include "reach.glsl" %}
{% endif %}
{% if status %}
{% include "status.glsl" %}
{% endif %}

{% if partial_sums | default %}
// For each of a thread's channels, the sum of what it has stored.
float own_sums[] = float[]({{ (["0.0"] * summed_lanes) | join(", ") }});

{% endif %}
{{ body }}
{% set levels = prologue | default or partial_sums | default %}
{% if levels %}
{% include "small_sums.glsl" %}

{% endif %}
void main() {
{% for name in live %}
    live_{{ name }} = sizes[{{ name }}];
{% endfor %}
{% if groups %}
    if (GROUP >= {{ groups }}) return;
{% endif %}
{% if levels %}
    prefetch_small_sums();
{% endif %}
{% if prologue | default %}
    add_small_sums();
    barrier();
{% endif %}
    run();
{% if partial_sums | default %}
    share_own_sums();
    barrier();
    add_small_sums();
{% endif %}
{% if reach %}
    report_reach();
{% endif %}
{% if status %}
    report_values();
{% if capabilities.max_loop_iterations %}
    report_cut_loops();
{% endif %}
{% endif %}
}
