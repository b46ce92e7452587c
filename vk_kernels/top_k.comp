// top_k.comp: lists, in ascending order, the SIZE keys that score.comp scored highest for one
// row. A radix select finds the threshold score, one byte at a time. Ties go to the earliest
// keys. Each key stands for TOKENS positions.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_index);

shared uint counts[256];
shared uvec2 found[THREADS]; // each thread's count of scores above the threshold, and equal to it

void main() {
    const uint row = args.first_row + gl_WorkGroupID.y, n = (Rows(args.rows).at[row].position + 1) / TOKENS;
    Words ranks = Words(row_address(args.ranks, gl_WorkGroupID.y, args.depth));
    Floats y = Floats(row_address(args.y, row, args.y_stride));
    if (n <= SIZE) {
        for (uint i = thread; i < SIZE; i += THREADS) y.at[i] = i < n ? i : 0;
        return;
    }
    uint threshold = 0, n_equal = SIZE;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[thread] = 0;
        barrier();
        for (uint i = thread; i < n; i += THREADS)
            if ((ranks.at[i] ^ threshold) >> shift < 256) atomicAdd(counts[ranks.at[i] >> shift & 255], 1);
        barrier();
        uint byte = 255;
        for (; byte > 0 && counts[byte] < n_equal; byte--) n_equal -= counts[byte];
        threshold |= byte << shift;
        barrier();
    }
    const uint first = thread * divide_up(n, THREADS), end = min(first + divide_up(n, THREADS), n);
    uvec2 own = uvec2(0), before = uvec2(0);
    for (uint i = first; i < end; i++) own += uvec2(ranks.at[i] > threshold, ranks.at[i] == threshold);
    found[thread] = own;
    barrier();
    for (uint t = 0; t < thread; t++) before += found[t];
    uint at = before.x + min(before.y, n_equal);
    for (uint i = first; i < end; i++)
        if (ranks.at[i] > threshold || (ranks.at[i] == threshold && before.y++ < n_equal)) y.at[at++] = i;
}
