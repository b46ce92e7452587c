// sort.comp: a counting sort of a step's MoE choices by expert, among SIZE experts. Each is stored
// as row << 8 | slot, and they are cut into GEMM tiles of up to TOKENS. The order within an expert
// varies from run to run, but changes no result.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_sort);

shared uint places[SIZE];
shared uint n_filled;

uint expert_of(uint i) { return Choices(args.choices).at[i + i / args.n_used].expert; }

void main() {
    const uint n_choices = args.n_rows * args.n_used;
    for (uint e = thread; e < SIZE; e += THREADS) places[e] = 0;
    barrier();
    for (uint i = thread; i < n_choices; i += THREADS) atomicAdd(places[expert_of(i)], 1);
    barrier();
    if (thread == 0) {
        uint n_tiles = 0;
        for (uint e = 0, first = 0; e < SIZE; e++) {
            uint n = places[e];
            for (uint at = 0; at < n; at += TOKENS)
                Tiles(args.tiles).at[n_tiles++] = gpu_tile(e, first + at, min(TOKENS, n - at));
            places[e] = first;
            first += n;
        }
        n_filled = n_tiles;
    }
    barrier();
    for (uint i = n_filled + thread; i < args.n_tiles; i += THREADS) Tiles(args.tiles).at[i].n = 0;
    for (uint i = thread; i < n_choices; i += THREADS)
        Words(args.sorted).at[atomicAdd(places[expert_of(i)], 1)] =
            i / args.n_used << 8 | i % args.n_used;
}
