// common.glsl: what every shader includes first.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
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
POINTER(Choices, gpu_choice, 8);
POINTER(Tiles, gpu_tile, 4);

// No shader writes these, so a driver can load them once for a whole subgroup.
#define TABLE(name, type, alignment)                                                               \
    layout(buffer_reference, buffer_reference_align = alignment) restrict readonly buffer name { type at[]; }

TABLE(Slabs, gpu_slab, 8);
TABLE(Rows, gpu_row, 16);
TABLE(Spans, gpu_span, 16);
TABLE(Pages, uint64_t, 8);

layout(constant_id = GPU_ID_MODE) const uint MODE = GPU_STORE;
layout(constant_id = GPU_ID_TOKENS) const uint TOKENS = 64;
layout(constant_id = GPU_ID_OUTPUTS) const uint OUTPUTS = 64;
layout(constant_id = GPU_ID_SIZE) const uint SIZE = 64;
layout(constant_id = GPU_ID_WARPS) const uint N_WARPS = 4;
layout(constant_id = GPU_ID_ACTIVATION) const uint ACTIVATION = 0;
layout(constant_id = GPU_ID_CAP) const float CAP = 0;
layout(constant_id = GPU_ID_COMPACT) const uint COMPACT = 0;
layout(constant_id = GPU_ID_PARAMETERS) const float PARAMETER0 = 0;
layout(constant_id = GPU_ID_PARAMETERS + 1) const float PARAMETER1 = 0;
layout(constant_id = GPU_ID_PARAMETERS + 2) const float PARAMETER2 = 0;

const bool COMPACT_INPUT = (COMPACT & GPU_COMPACT_INPUT) != 0;
const bool COMPACT_OUTPUT = (COMPACT & GPU_COMPACT_OUTPUT) != 0;

// min() and max() do not make constants.
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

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

vec4 gelu(vec4 x) { return x * sigmoid(x * (1.59576912 + 0.0713548163 * x * x)); }

vec4 softcap(vec4 x, float cap) { return cap * (2 * sigmoid(2 / cap * x) - 1); }

float softplus(float x) {
    const float e = exp(min(x, 20));
    return x > 20 ? x : e < 1e-2 ? e * (1 - e * (0.5 - e / 3)) : log(1 + e);
}

// The cases are those of `activation` in src/model/block.h. The parameters are its limits.
vec4 activate(vec4 gate, vec4 up) {
    if (ACTIVATION == 0) return gate * sigmoid(gate) * up;
    if (ACTIVATION == 1) return gelu(gate) * up;
    if (ACTIVATION == 4) return softcap(gate, PARAMETER0) * sigmoid(gate) * softcap(up, PARAMETER1);
    gate = min(gate, ACTIVATION == 2 ? 7 : PARAMETER0);
    if (ACTIVATION == 2) return gate * sigmoid(1.702 * gate) * (clamp(up, -7, 7) + 1);
    return gate * sigmoid(gate) * clamp(up, -PARAMETER1, PARAMETER1);
}

vec4 apply_cap(vec4 x) { return CAP == 0 ? x : softcap(x, CAP); }

// What multiplies a head that may be no longer than PARAMETER0, given the sum of its squares.
float clip_factor(float squares) { return min(PARAMETER0 / (sqrt(squares) + 1e-6), 1); }

// What multiplies such a query far into the context. The other parameters are log_floor and log_gain.
float query_gain(uint position) {
    return PARAMETER2 == 0 ? 1 : 1 + PARAMETER2 * log(max((position + 1) / PARAMETER1, 1));
}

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

// Rounds x times a factor to integers, which are in the low 22 bits of the result. Adding 1.5 * 2^23
// to a float does that.
uvec4 rounded_bits(vec4 x, float factor) { return floatBitsToUint(fma(x, vec4(factor), vec4(12582912))); }

// Rounds to the 11 bits of a half, to nearest (Veltkamp's splitting). packHalf2x16 may round as it
// likes, and on AMD it truncates, which would bias every value toward zero.
vec4 round_to_halves(vec4 x) {
    precise vec4 spread = 8193 * x;
    precise vec4 rounded = spread - (spread - x);
    return rounded;
}

uvec2 pack_halves(vec4 x) {
    x = round_to_halves(x);
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

uvec4 pack_halves(vec4 a, vec4 b) { return uvec4(pack_halves(a), pack_halves(b)); }

vec4 unpack_halves(uvec2 bits) { return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y)); }

// ---- Rows of an op's input and output, which may be compact (see interface.h)

// The exponent is that of the largest value once it is rounded. That of a NaN stays one.
uvec2 to_compact(vec4 x) {
    const uint exponent = clamp(largest_bits(0, x) + 0x400 >> 23, 13, 255);
    const uvec4 integers = rounded_bits(x, uintBitsToFloat(2 * 127 + 12 - exponent << 23));
    return integers.xz << 18 | (integers.yw & 0x3fff) << 4 | uvec2(exponent & 15, exponent >> 4);
}

float compact_unit(uvec2 bits) { return uintBitsToFloat((bits.x & 15) << 23 | (bits.y & 15) << 27) / 4096; }

vec4 from_compact(uvec2 bits) { return compact_unit(bits) * vec4(ivec4(bits.xxyy << uvec4(0, 14, 0, 14)) >> 18); }

uint64_t input_row(uint64_t rows, uint row, uint stride) {
    return row_address(rows, row, COMPACT_INPUT ? stride / 2 : stride);
}

uint64_t output_row(uint64_t rows, uint row, uint stride) {
    return row_address(rows, row, COMPACT_OUTPUT ? stride / 2 : stride);
}

// The index of a vector counts vectors of four values.
vec4 load_vector(uint64_t row, uint i) {
    return COMPACT_INPUT ? from_compact(Pairs(row).at[i]) : Vectors(row).at[i];
}

float load_value(uint64_t row, uint i) {
    if (!COMPACT_INPUT) return Floats(row).at[i];
    const uvec2 bits = Pairs(row).at[i / 4];
    return compact_unit(bits) * (int((i % 4 < 2 ? bits.x : bits.y) << i % 2 * 14) >> 18);
}

void store_vector(uint64_t row, uint i, vec4 x) {
    if (COMPACT_OUTPUT) Pairs(row).at[i] = to_compact(x);
    else Vectors(row).at[i] = x;
}
