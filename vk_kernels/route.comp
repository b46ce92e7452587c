// route.comp: chooses one row's experts, of SIZE. An expert's slot is the number that beat it.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_route);

// Scores as integers of the same order, so that even NaNs give each slot one expert.
shared uint keys[SIZE];
shared gpu_choice chosen[64]; // with their scores

void main() {
    const uint row = gl_WorkGroupID.y;
    Floats scores = Floats(row_address(args.scores, row, args.stride));
    for (uint e = thread; e < SIZE; e += THREADS) {
        uint bits = floatBitsToUint(scores.at[e]);
        keys[e] = bits >> 31 == 0 ? bits | 0x80000000 : ~bits;
    }
    barrier();
    for (uint e = thread; e < SIZE; e += THREADS) {
        uint slot = 0, key = keys[e];
        for (uint other = 0; other < SIZE; other++)
            slot += uint(keys[other] > key || (keys[other] == key && other < e));
        if (slot < args.n_used) chosen[slot] = gpu_choice(e, scores.at[e]);
    }
    barrier();
    if (thread > args.n_used) return;
    gpu_choice result = gpu_choice(0, 1);
    if (thread < args.n_used) {
        float top = chosen[0].weight, sum = 0;
        for (uint slot = 0; slot < args.n_used; slot++) sum += exp(chosen[slot].weight - top);
        result = chosen[thread];
        result.weight = args.scale * exp(result.weight - top) / sum;
    } else if (args.dense_scores != 0) {
        result.weight = sigmoid(Floats(row_address(args.dense_scores, row, args.stride)).at[0]);
    }
    Choices(args.choices).at[row * (args.n_used + 1) + thread] = result;
}
