// peak.comp: measures a GPU's limits. With SIZE 0, each workgroup reads its args.n quads of args.x.
// Otherwise it multiplies two tiles of 128 x 32 halves in shared memory args.n times.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_peak);

const uint WARPS_DOWN = 2, WARPS_ACROSS = N_WARPS / 2, DOWN = 4, ACROSS = 8 / WARPS_ACROSS, STRIDE = 5;

shared uvec4 tile[SIZE == 0 ? 1 : 256 * STRIDE];

#include "tiles.glsl"

uvec4 read_memory() {
    Quads x = Quads(args.x + 16ul * args.n * gl_WorkGroupID.x);
    uvec4 bits = uvec4(0);
    for (uint at = 0; at < args.n; at += 4 * THREADS) {
        [[unroll]] for (uint i = 0; i < 4; i++) bits ^= x.at[at + i * THREADS + thread];
    }
    return bits;
}

// Every sum is stored, so that no product can be left out.
uvec4 multiply_tiles() {
    for (uint i = thread; i < tile.length(); i += THREADS) tile[i] = (uvec4(i) * 0x9e3779b9 & 0x83ff83ff) | 0x30003000;
    [[unroll]] for (uint j = 0; j < ACROSS; j++) clear_column(j);
    const Operand left = Operand(warp_row * STRIDE, STRIDE);
    const Operand right = Operand((128 + warp % WARPS_ACROSS * ACROSS * 16) * STRIDE, STRIDE);
    barrier();
    for (uint i = 0; i < args.n && warp_has_work(); i++) multiply(0, ACROSS, left, right, 4, 128);
    uvec4 bits = uvec4(0);
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        barrier();
        if (warp_has_work()) store_strip(i, ACROSS, warp * 64 * ACROSS, 4 * ACROSS);
        barrier();
        bits ^= tile[thread];
    }
    return bits;
}

void main() {
    const uvec4 bits = SIZE == 0 ? read_memory() : multiply_tiles();
    if (args.y != 0) Quads(args.y).at[gl_GlobalInvocationID.x] = bits; // keeps the work from being dropped
}
