// gemm.comp: one matrix times many tokens. A workgroup has TOKENS tokens and OUTPUTS rows of
// weights. It steps along K one group of 32 at a time, and fetches the next group while it
// multiplies.
//
// With args.tiles (MoE), a workgroup's tokens all chose the same expert. Otherwise workgroup z may
// be an attention head with a matrix of its own (MLA). In GPU_FFN_UP the rows alternate between
// panels of the gate and of the up matrix, so a workgroup has half as many outputs.
//
// Both operands have each four values along K in the order 0, 2, 1, 3, in which masks alone take
// the codes out of a word.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_gemm);

const uint WARPS_DOWN = TOKENS > 64 || N_WARPS > 4 ? 2 : 1;
const uint WARPS_ACROSS = MIN(N_WARPS / WARPS_DOWN, OUTPUTS / 16);
const uint DOWN = TOKENS / WARPS_DOWN / 16, ACROSS = OUTPUTS / WARPS_ACROSS / 16;

// Odd strides avoid bank conflicts in shared memory.
const uint STRIDE = 5, WEIGHTS = TOKENS * STRIDE, STRIP_STRIDE = OUTPUTS / 4 + 1;
const uint OPERAND_QUADS = WEIGHTS + OUTPUTS * STRIDE, STRIP_QUADS = WARPS_DOWN * 16 * STRIP_STRIDE;
const uint LOADS = TOKENS / 32; // quads of input for a thread
const uint N_MATRICES = MODE == GPU_FFN_UP ? 2 : 1, WIDTH = OUTPUTS / N_MATRICES;

shared uvec4 tile[MAX(OPERAND_QUADS, STRIP_QUADS)];

#include "formats.glsl"
#include "tiles.glsl"

#define warp_column (warp % WARPS_ACROSS * ACROSS * 16)

gpu_tile work;
gpu_slab slabs[2];
uint first_output;

// Returns the row of a token, and which of that row's MoE choices it is.
uvec2 find_token(uint token) {
    uint index = work.first + min(token, work.n - 1);
    if (args.tiles == 0) return uvec2(index, work.expert);
    index = Words(args.sorted).at[index];
    return uvec2(index >> 8, index & 255);
}

#ifdef MATRIX
// Dequantizes four codes in pairs of halves. A byte under the exponent of 1,024 is the half
// 1,024 + byte, so no conversion is needed.
uvec2 dequantize(uint format, uint codes, float scale, float offset) {
    const uint bytes = has_min(format) ? codes : codes ^ BYTES(128);
    const float16_t zero = float16_t(has_min(format) ? 1024 : 1024 + 128);
    uvec2 pairs;
    [[unroll]] for (uint i = 0; i < 2; i++) {
        precise f16vec2 pair = unpackFloat2x16((bytes >> 8 * i & 0x00ff00ff) | 0x64006400) - zero;
        pairs[i] = packFloat2x16(has_min(format) ? fma(pair, f16vec2(scale), f16vec2(offset))
                                                 : pair * float16_t(scale));
    }
    return pairs;
}
#else
uvec2 dequantize(uint format, uint codes, float scale, float offset) {
    return pack_halves(code_weights(codes, scale, offset).xzyw);
}
#endif

void stage_weights(uint format, Raw raw, uint group) {
    Group g = decode(format, raw, group);
    uvec2 halves[8];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        if (format == F16) {
            uvec2 bits = i % 2 == 0 ? raw.quads[i / 2].xy : raw.quads[i / 2].zw;
            halves[i] = uvec2((bits.x & 0xffff) | bits.y << 16, bits.x >> 16 | (bits.y & 0xffff0000));
        } else if (is_float(format)) {
            halves[i] = pack_halves(float_weights(format, raw, i).xzyw);
        } else {
            halves[i] = dequantize(format, g.codes[i / 4][i % 4], g.scales[i / 4], g.mins[i / 4]);
        }
    }
    [[unroll]] for (uint i = 0; i < 4; i++)
        tile[WEIGHTS + thread * STRIDE + i] = uvec4(halves[2 * i], halves[2 * i + 1]);
}

// What a thread stages: one row of weights, and a quad of each of LOADS tokens.
Row row;
uint64_t token_quads[LOADS];
Raw raw;
uvec4 inputs[LOADS];

#define is_up (N_MATRICES == 2 && thread / 16 % 2 == 1)
#define has_row (OUTPUTS == THREADS || thread < OUTPUTS)
#define has_other_format (FORMAT1 != GPU_NO_FORMAT && is_up)

void fetch_group(uint group) {
    if (has_row) raw = has_other_format ? fetch(FORMAT1, row, group) : fetch(FORMAT0, row, group);
    [[unroll]] for (uint i = 0; i < LOADS; i++) inputs[i] = Quads(token_quads[i] + 64 * group).at[0];
}

void stage_group(uint group) {
    barrier();
    if (has_row && has_other_format) stage_weights(FORMAT1, raw, group);
    else if (has_row) stage_weights(FORMAT0, raw, group);
    [[unroll]] for (uint i = 0; i < LOADS; i++) tile[(32 * i + thread / 4) * STRIDE + thread % 4] = inputs[i];
    barrier();
}

// The first fetch is outside the loop. If some turn did not stage, the compiler could not tell that
// the last loads had arrived, and would wait for the new ones before the multiplication.
void accumulate() {
    uint own = first_output + thread / (16 * N_MATRICES) * 16 + thread % 16;
    row = find_row(is_up ? slabs[1] : slabs[0], min(own, args.n_out - 1));
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uvec2 token = find_token(32 * i + thread / 4);
        token_quads[i] = args.x + 16ul * (token.x * (args.x_stride / 8) + token.y * (args.x_slot / 8) + thread % 4);
    }
    fetch_group(0);
    for (uint group = 0; group < slabs[0].n_groups; group++) {
        stage_group(group);
        fetch_group(min(group + 1, slabs[0].n_groups - 1));
        if (warp_has_work())
            multiply(0, ACROSS, Operand(warp_row * STRIDE, STRIDE), Operand(WEIGHTS + warp_column * STRIDE, STRIDE), 4,
                     WARPS_DOWN == 1 ? work.n : TOKENS);
    }
}

vec4 finish(uint at, float scale, gpu_slab slab, uint column) {
    vec4 sum = scale * slab.scale * uintBitsToFloat(tile[at]);
    return slab.bias == 0 ? sum : sum + Vectors(slab.bias).at[column % GPU_SLAB_ROWS / 4];
}

// Writes out strip `i` of every warp, four outputs to a thread.
void write_strips(uint i) {
    [[dont_unroll]] for (uint n = thread; n < WARPS_DOWN * 16 * WIDTH / 4; n += THREADS) {
        uint line = n / (WIDTH / 4), quad = n % (WIDTH / 4), column = first_output + 4 * quad;
        uint index = (line / 16 * DOWN + i) * 16 + line % 16;
        if (index >= work.n || column >= args.n_out) continue;
        uvec2 token = find_token(index);
        float scale = Floats(args.scales).at[token.x];
        uint at = line * STRIP_STRIDE + quad / 4 * 4 * N_MATRICES + quad % 4;
        vec4 value = finish(at, scale, slabs[0], column);
        if (MODE == GPU_FFN_UP) value = activate(value, finish(at + 4, scale, slabs[1], column));
        const uint64_t y = output_row(args.y, token.x, args.y_stride);
        at = (token.y * args.y_slot + column) / 4;
        store_vector(y, at, MODE == GPU_ADD ? Vectors(y).at[at] + value : apply_cap(value));
    }
}

void main() {
    uint first = gl_WorkGroupID.y * TOKENS;
    work = args.tiles == 0 ? gpu_tile(gl_WorkGroupID.z, first, min(TOKENS, args.n_rows - first))
                           : Tiles(args.tiles).at[gl_WorkGroupID.y];
    if (work.n == 0) return;
    first_output = gl_WorkGroupID.x * WIDTH;
    uint slab = work.expert * args.expert_slabs + first_output / GPU_SLAB_ROWS;
    [[unroll]] for (uint i = 0; i < N_MATRICES; i++) slabs[i] = Slabs(args.slabs[i]).at[slab];
    load_tables();
    [[unroll]] for (uint j = 0; j < ACROSS; j++) clear_column(j);
    if (slabs[0].n_groups > 0) accumulate();
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        barrier();
        uint at = warp / WARPS_ACROSS * 16 * STRIP_STRIDE + warp_column / 4;
        if (warp_has_work()) store_strip(i, ACROSS, at, STRIP_STRIDE);
        barrier();
        write_strips(i);
    }
}
