// common.glsl: what every shader includes first.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#ifdef MATRIX
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif

#include "vulkan/interface.h"

#define ARGUMENTS(type) layout(push_constant) uniform Arguments { type args; }

// Name(address).at[i] is item i of an array in memory. Lavapipe runs a loop's body once more after
// the loop's end, so an address that all threads share must be valid for that iteration too.
#define POINTER(name, type, alignment)                                                             \
    layout(buffer_reference, buffer_reference_align = alignment) buffer name { type at[]; }

POINTER(Floats, float, 4);
POINTER(Vectors, vec4, 16);
POINTER(Shorts, uint16_t, 2);
POINTER(Words, uint, 4);
POINTER(Pairs, uvec2, 8);
POINTER(Quads, uvec4, 16);
POINTER(Longs, uint64_t, 8);
POINTER(Slabs, gpu_slab, 8);
POINTER(Rows, gpu_row, 16);
POINTER(Spans, gpu_span, 16);
POINTER(Choices, gpu_choice, 8);
POINTER(Tiles, gpu_tile, 4);

layout(constant_id = GPU_ID_MODE) const uint MODE = GPU_STORE;
layout(constant_id = GPU_ID_TOKENS) const uint TOKENS = 64;
layout(constant_id = GPU_ID_OUTPUTS) const uint OUTPUTS = 64;
layout(constant_id = GPU_ID_SIZE) const uint SIZE = 64;
layout(constant_id = GPU_ID_WARPS) const uint N_WARPS = 4;
layout(constant_id = GPU_ID_ACTIVATION) const uint ACTIVATION = 0;
layout(constant_id = GPU_ID_CAP) const float CAP = 0;

#define MIN(a, b) ((a) < (b) ? (a) : (b)) // min() does not make a constant

#define thread gl_LocalInvocationIndex
#define THREADS gl_WorkGroupSize.x

const uint GROUP = 32;

// Stands for minus infinity, which shaders need not keep. It stays finite if a compiler multiplies
// it by log2(e) for exp().
const float LOWEST = -1e30;

uint divide_up(uint n, uint unit) { return (n + unit - 1) / unit; }
uint round_up(uint n, uint unit) { return divide_up(n, unit) * unit; }

uint64_t row_address(uint64_t floats, uint row, uint stride) {
    return floats + uint64_t(row) * (4 * stride);
}

vec4 sigmoid(vec4 x) { return 1 / (1 + exp(min(-x, 80))); }
float sigmoid(float x) { return 1 / (1 + exp(min(-x, 80))); }
float silu(float x) { return x * sigmoid(x); }

// The cases are those of `activation` in src/model/network.h.
vec4 activate(vec4 gate, vec4 up) {
    if (ACTIVATION == 0) return gate * sigmoid(gate) * up;
    if (ACTIVATION == 1) return gate * sigmoid(gate * (1.59576912 + 0.0713548163 * gate * gate)) * up;
    gate = min(gate, 7);
    return gate * sigmoid(1.702 * gate) * (clamp(up, -7, 7) + 1);
}

vec4 apply_cap(vec4 x) { return CAP == 0 ? x : CAP * (2 * sigmoid(2 / CAP * x) - 1); }

// Maps a float to an integer that sorts in the same order, and gives NaNs a place in that order
// too.
uint rank_of(float x) {
    uint bits = x == 0 ? 0 : floatBitsToUint(x);
    return bits >> 31 == 0 ? bits | 0x80000000 : ~bits;
}

// Returns the bits of the largest magnitude. They are compared as integers, so that a NaN is not
// lost.
uint largest_bits(uint so_far, vec4 x) {
    uvec4 bits = floatBitsToUint(x) & 0x7fffffff;
    return max(max(so_far, max(bits.x, bits.y)), max(bits.z, bits.w));
}

uvec4 pack_halves(vec4 a, vec4 b) {
    return uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw));
}

vec4 unpack_halves(uvec2 bits) { return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y)); }

// Cuts each span's items, `per_row` for each row, into runs of `size`, and finds run number `index`.
bool find_run(uint64_t spans, uint n_spans, uint per_row, uint size, uint index, out gpu_span span,
              out uint first) {
    for (uint i = 0; i < n_spans; i++) {
        span = Spans(spans).at[i];
        first = index * size;
        if (first < span.n_rows * per_row) return true;
        index -= divide_up(span.n_rows * per_row, size);
    }
    return false;
}
