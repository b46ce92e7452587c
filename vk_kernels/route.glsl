// route.glsl: the MoE router's top-k for one row. One subgroup does it all, so it needs no barrier
// and can run inside another shader. The including shader has a gpu_route named `router`.

layout(constant_id = GPU_ID_ROUTER) const uint N_EXPERTS = 1;
layout(constant_id = GPU_ID_ROUTER + 1) const uint N_USED = 1;
layout(constant_id = GPU_ID_ROUTER + 2) const uint ROUTER_FLAGS = 0;
layout(constant_id = GPU_ID_ROUTER + 3) const float SCORE_SCALE = 1;
layout(constant_id = GPU_ID_ROUTER + 4) const float ROUTED_SCALE = 1;
layout(constant_id = GPU_ID_ROUTER + 5) const uint N_LISTED_TOKENS = 0; // in hash routing

const bool HAS_SIGMOID = (ROUTER_FLAGS & GPU_HAS_SIGMOID) != 0;
const bool HAS_SQRT_SOFTPLUS = (ROUTER_FLAGS & GPU_HAS_SQRT_SOFTPLUS) != 0;
const bool HAS_CHOICE_BIAS = (ROUTER_FLAGS & GPU_HAS_CHOICE_BIAS) != 0;

// Each lane has every gl_SubgroupSize-th expert. One that has been chosen has a rank of 0.
shared uint ranks[MAX(N_EXPERTS, 1)];
shared uint chosen[MAX(N_USED, 1)]; // the best first

gpu_choice find_choice(uint row, uint slot) { return Choices(router.choices).at[row * (N_USED + 1) + slot]; }

float beside_scores(uint row, int column) {
    return Floats(row_address(router.scores, row, router.stride) + uint64_t(4l * column)).at[0];
}

// The times that the row's token lists an expert. The token may have come from another machine.
float times_listed(uint row, uint expert) {
    const uint token = min(uint(beside_scores(row, router.token_column)), N_LISTED_TOKENS - 1);
    float n = 0;
    [[unroll]] for (uint i = 0; i < N_USED; i++) n += float(Floats(router.bias).at[token * N_USED + i] == expert);
    return n;
}

float find_score(uint row, uint expert) {
    float score = SCORE_SCALE * Floats(row_address(router.scores, row, router.stride)).at[expert];
    if (HAS_SIGMOID) score = sigmoid(score);
    if (HAS_SQRT_SOFTPLUS) score = sqrt(softplus(score));
    return N_LISTED_TOKENS > 0 ? score * times_listed(row, expert) : score;
}

// Returns the lane's ith expert. The last lanes may have one fewer than the first.
uint own_expert(uint i) { return i * gl_SubgroupSize + gl_SubgroupInvocationID; }
bool is_expert(uint e) { return N_EXPERTS % gl_SubgroupSize == 0 || e < N_EXPERTS; }

// Fills the first `n` entries of `chosen`. Of experts that tie, the first wins.
void choose_experts(uint row, uint n) {
    const uint n_own = divide_up(N_EXPERTS, gl_SubgroupSize);
    for (uint first = 0; first < n_own; first += 8) { // eight loads in flight
        float scores[8];
        [[unroll]] for (uint i = 0; i < 8; i++) {
            const uint e = min(own_expert(first + i), N_EXPERTS - 1);
            scores[i] = find_score(row, e) + (HAS_CHOICE_BIAS ? Floats(router.bias).at[e] : 0);
        }
        [[unroll]] for (uint i = 0; i < 8; i++)
            if (own_expert(first + i) < N_EXPERTS) ranks[own_expert(first + i)] = max(rank_of(scores[i]), 1);
    }
    [[dont_unroll]] for (uint slot = 0; slot < n; slot++) {
        uint best = 0, expert = 0;
        for (uint i = 0; i < n_own; i++) {
            uint e = own_expert(i), rank = is_expert(e) ? ranks[e] : 0;
            expert = rank > best ? e : expert;
            best = max(best, rank);
        }
        const uint winner = subgroupMin(best == subgroupMax(best) ? expert : N_EXPERTS);
        if (winner % gl_SubgroupSize == gl_SubgroupInvocationID) {
            ranks[winner] = 0;
            chosen[slot] = winner;
        }
    }
    subgroupBarrier();
}

float unscaled_weight(uint row, uint slot) {
    float score = find_score(row, chosen[slot]);
    return HAS_SIGMOID || HAS_SQRT_SOFTPLUS ? score : exp(score - find_score(row, chosen[0]));
}

// Writes out all of a row's chosen experts with their weights, and the dense branch's weight.
void write_choices(uint row) {
    Choices to = Choices(router.choices + 8ul * row * (N_USED + 1));
    float sum = 0;
    for (uint slot = gl_SubgroupInvocationID; slot < N_USED; slot += gl_SubgroupSize)
        sum += unscaled_weight(row, slot);
    sum = max(subgroupAdd(sum), exp2(-14));
    for (uint slot = gl_SubgroupInvocationID; slot < N_USED; slot += gl_SubgroupSize) {
        float weight = ROUTED_SCALE * unscaled_weight(row, slot) / sum;
        if (router.expert_scales != 0) weight *= Floats(router.expert_scales).at[chosen[slot]];
        to.at[slot] = gpu_choice(chosen[slot], weight);
    }
    if (gl_SubgroupInvocationID > 0) return;
    float weight = 1;
    if (router.dense_column != 0) weight = sigmoid(beside_scores(row, router.dense_column));
    to.at[N_USED] = gpu_choice(0, weight);
}
