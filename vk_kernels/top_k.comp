// top_k.comp: lists, in ascending order, the SIZE keys that score.comp scored highest for one
// row. A radix select finds the threshold score, one byte at a time. Ties go to the earliest
// keys. Each key stands for TOKENS positions.
//
// In decode the GPU has only this workgroup to run, so it keeps many loads in flight, and no thread
// walks through shared memory.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_index);

shared uint counts[256];
shared uvec2 subgroup_sums[THREADS / 4];
shared uvec2 boundary; // the threshold's next byte, and how many keys with that byte are wanted

uint n_keys;
uvec4 fetched[4];

// Fetches 16 ranks, in four quads that are `step` keys apart.
void fetch(uint first, uint step) {
    Quads ranks = Quads(row_address(args.ranks, gl_WorkGroupID.y, args.depth));
    [[unroll]] for (uint i = 0; i < 4; i++) fetched[i] = ranks.at[min(first + i * step, n_keys - 1) / 4];
}

// The sum over the threads before this one. A barrier must come between two calls.
uvec2 sum_before(uvec2 x) {
    uvec2 sum = subgroupExclusiveAdd(x);
    if (gl_SubgroupInvocationID == gl_SubgroupSize - 1) subgroup_sums[gl_SubgroupID] = sum + x;
    barrier();
    for (uint i = 0; i < gl_SubgroupID; i++) sum += subgroup_sums[i];
    return sum;
}

// The thread's place in the order of sum_before.
#define place (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)

// Counts the keys by their byte at `shift`, of those whose higher bytes are the threshold's.
void count_bytes(uint threshold, int shift) {
    counts[thread] = 0;
    barrier();
    for (uint first = 4 * thread; first < n_keys; first += 16 * THREADS) {
        fetch(first, 4 * THREADS);
        [[unroll]] for (uint i = 0; i < 16; i++) {
            const uint key = first + i / 4 * 4 * THREADS + i % 4, rank = fetched[i / 4][i % 4];
            if (key < n_keys && (rank ^ threshold) >> shift < 256) atomicAdd(counts[rank >> shift & 255], 1);
        }
    }
    barrier();
}

// Writes the keys above the threshold, and the first `n_equal` at it. A thread has a run of keys.
void list_keys(Floats y, uint threshold, uint n_equal) {
    const uint run = round_up(divide_up(n_keys, THREADS), 16), end = min((place + 1) * run, n_keys);
    uvec2 own = uvec2(0);
    for (uint first = place * run; first < end; first += 16) {
        fetch(first, 4);
        [[unroll]] for (uint i = 0; i < 16; i++)
            if (first + i < end) own += uvec2(fetched[i / 4][i % 4] > threshold, fetched[i / 4][i % 4] == threshold);
    }
    uvec2 before = sum_before(own);
    uint at = before.x + min(before.y, n_equal);
    for (uint first = place * run; first < end; first += 16) {
        fetch(first, 4);
        [[unroll]] for (uint i = 0; i < 16; i++) {
            const uint rank = fetched[i / 4][i % 4];
            if (first + i < end && (rank > threshold || (rank == threshold && before.y++ < n_equal))) y.at[at++] = first + i;
        }
    }
}

void main() {
    const uint row = args.first_row + gl_WorkGroupID.y;
    Floats y = Floats(row_address(args.y, row, args.y_stride));
    n_keys = (Rows(args.rows).at[row].position + 1) / TOKENS;
    if (n_keys <= SIZE) {
        for (uint i = thread; i < SIZE; i += THREADS) y.at[i] = i < n_keys ? i : 0;
        return;
    }
    uint threshold = 0, n_equal = SIZE;
    [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
        count_bytes(threshold, shift);
        const uint byte = 255 - place, count = counts[byte], n_higher = sum_before(uvec2(count, 0)).x;
        if (n_higher < n_equal && n_equal <= n_higher + count) boundary = uvec2(byte, n_equal - n_higher);
        barrier();
        threshold |= boundary.x << shift;
        n_equal = boundary.y;
    }
    list_keys(y, threshold, n_equal);
}
