// route.comp: the MoE router's top-k for one row, among SIZE experts. An expert's slot is the
// number of experts that outscore it.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_route);

shared uint ranks[SIZE];
shared gpu_choice chosen[64]; // with their scores

float find_score(uint expert) {
    float score = args.score_scale * Floats(row_address(args.scores, gl_WorkGroupID.y, args.stride)).at[expert];
    return args.has_sigmoid != 0 ? sigmoid(score) : score;
}

float weight_of(uint slot) {
    return args.has_sigmoid != 0 ? chosen[slot].weight : exp(chosen[slot].weight - chosen[0].weight);
}

void main() {
    const uint row = gl_WorkGroupID.y;
    for (uint e = thread; e < SIZE; e += THREADS)
        ranks[e] = rank_of(find_score(e) + (args.bias != 0 ? Floats(args.bias).at[e] : 0));
    barrier();
    for (uint e = thread; e < SIZE; e += THREADS) {
        uint slot = 0, rank = ranks[e];
        for (uint other = 0; other < SIZE; other++)
            slot += uint(ranks[other] > rank || (ranks[other] == rank && other < e));
        if (slot < args.n_used) chosen[slot] = gpu_choice(e, find_score(e));
    }
    barrier();
    if (thread > args.n_used) return;
    gpu_choice result = gpu_choice(0, 1);
    if (thread < args.n_used) {
        float sum = 0;
        for (uint slot = 0; slot < args.n_used; slot++) sum += weight_of(slot);
        result = gpu_choice(chosen[thread].expert, args.scale * weight_of(thread) / max(sum, exp2(-14)));
        if (args.expert_scales != 0) result.weight *= Floats(args.expert_scales).at[result.expert];
    } else if (args.dense_scores != 0) {
        result.weight = sigmoid(Floats(row_address(args.dense_scores, row, args.stride)).at[0]);
    }
    Choices(args.choices).at[row * (args.n_used + 1) + thread] = result;
}
