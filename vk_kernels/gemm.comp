// gemm.comp: one matrix times many tokens. A workgroup has TOKENS tokens and OUTPUTS rows of
// weights. It steps along K one group of 32 at a time, and fetches the next group while it
// multiplies.
//
// With args.tiles (MoE), a workgroup's tokens all chose the same expert. Otherwise workgroup z may
// be an attention head with a matrix of its own (MLA). In GPU_FFN_UP the rows alternate between
// panels of the gate and of the up matrix, so a workgroup has half as many outputs.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_gemm);

const uint WARPS_DOWN = TOKENS > 64 || N_WARPS > 4 ? 2 : 1;
const uint WARPS_ACROSS = MIN(N_WARPS / WARPS_DOWN, OUTPUTS / 16);
const uint N_BLOCKS = 1, DOWN = TOKENS / WARPS_DOWN / 16, ACROSS = OUTPUTS / WARPS_ACROSS / 16;

// Odd strides avoid bank conflicts in shared memory.
const uint STRIDE = 5, WEIGHTS = TOKENS * STRIDE, STRIP_STRIDE = OUTPUTS / 4 + 1;
const uint OPERAND_QUADS = WEIGHTS + OUTPUTS * STRIDE, STRIP_QUADS = WARPS_DOWN * 16 * STRIP_STRIDE;
const uint LOADS = TOKENS / 32; // quads of input for a thread
const uint N_MATRICES = MODE == GPU_FFN_UP ? 2 : 1, WIDTH = OUTPUTS / N_MATRICES;

shared uvec4 tile[OPERAND_QUADS > STRIP_QUADS ? OPERAND_QUADS : STRIP_QUADS];

#include "formats.glsl"
#include "tiles.glsl"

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

void stage_weights(uint format, Raw raw, uint group) {
    vec4 weights[8] = to_floats(format, raw, group);
    [[unroll]] for (uint i = 0; i < 4; i++)
        tile[WEIGHTS + thread * STRIDE + i] =
            format == F16 ? raw.quads[i] : pack_halves(weights[2 * i], weights[2 * i + 1]);
}

void accumulate() {
    const bool is_up = N_MATRICES == 2 && thread / 16 % 2 == 1, has_row = thread < OUTPUTS;
    const bool is_other = FORMAT1 != GPU_NO_FORMAT && is_up;
    uint own = first_output + thread / (16 * N_MATRICES) * 16 + thread % 16;
    Row row = find_row(is_up ? slabs[1] : slabs[0], min(own, args.n_out - 1));
    uint starts[LOADS];
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uvec2 token = find_token(32 * i + thread / 4);
        starts[i] = token.x * (args.x_stride / 8) + token.y * (args.x_slot / 8) + thread % 4;
    }
    Raw raw;
    uvec4 inputs[LOADS];
    for (uint group = 0; group <= slabs[0].n_groups; group++) {
        if (group > 0) {
            barrier();
            if (has_row && is_other) stage_weights(FORMAT1, raw, group - 1);
            else if (has_row) stage_weights(FORMAT0, raw, group - 1);
            [[unroll]] for (uint i = 0; i < LOADS; i++)
                tile[(32 * i + thread / 4) * STRIDE + thread % 4] = inputs[i];
            barrier();
        }
        uint next = min(group, slabs[0].n_groups - 1);
        if (has_row) raw = is_other ? fetch(FORMAT1, row, next) : fetch(FORMAT0, row, next);
        [[unroll]] for (uint i = 0; i < LOADS; i++) inputs[i] = Quads(args.x).at[starts[i] + 4 * next];
        if (group > 0 && warp_has_work())
            multiply(0, warp_row * STRIDE, WEIGHTS + warp_column * STRIDE, STRIDE, 4,
                     WARPS_DOWN == 1 ? work.n : TOKENS);
    }
}

vec4 finish(uint at, float scale, gpu_slab slab, uint column) {
    vec4 sum = scale * uintBitsToFloat(tile[at]);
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
        Vectors y = Vectors(row_address(args.y, token.x, args.y_stride));
        at = (token.y * args.y_slot + column) / 4;
        y.at[at] = MODE == GPU_ADD ? y.at[at] + value : apply_cap(value);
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
    clear(0);
    accumulate();
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        barrier();
        uint at = warp / WARPS_ACROSS * 16 * STRIP_STRIDE + warp_column / 4;
        if (warp_has_work()) store_strip(0, i, at, STRIP_STRIDE);
        barrier();
        write_strips(i);
    }
}
