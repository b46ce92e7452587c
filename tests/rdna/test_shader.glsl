// test_shader.glsl: what run_shader.c gives a shader. It runs 8 workgroups, twice.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_KHR_memory_scope_semantics : require

const uint THREADS = 128, N_WORKGROUPS = 8, N_WORDS = 1 << 19;

layout(local_size_x = THREADS) in;
layout(constant_id = 0) const uint VARIANT = 0;
layout(push_constant) uniform Arguments { uint64_t address; uint pass; };

layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Shorts { uint16_t at[]; };

#define words Words(address).at
#define shorts Shorts(address).at
#define thread gl_LocalInvocationIndex
#define workgroup gl_WorkGroupID.x
