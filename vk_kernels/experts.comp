// experts.comp: the mat-vec products of a feed-forward's dense branch and of its MoE experts, which
// are SIZE wide. A workgroup has OUTPUTS outputs of one branch. The modes are:
//
//   FFN_UP  writes each token's activations: the dense branch's, and then those of each choice. The
//           workgroup's rows alternate between panels of the gate and of the up matrix.
//   STORE   writes the down projections, of args.stride each, that gather.comp sums.
//
// There are workgroups for each choice of each token. Where several tokens chose one expert, those
// of the first token multiply for all of them, so each weight is read once. Given the router's scores,
// each workgroup routes a single token for itself, which is quicker than waiting for route.comp.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_experts);

#include "matvec.glsl"

#define router args.route
#include "route.glsl"

const bool IS_UP = MODE == GPU_FFN_UP;
const uint ABSENT = ~0u;

// Which of each token's choices the expert is. That of the dense branch is N_USED.
shared uint slots[TOKENS];

gpu_slab slabs[2];
uint first_row, n_out;

uint activation_column(uint slot) { return slot == N_USED ? 0 : args.n_dense + slot * SIZE; }

uint first_input_group(Pass p, uint token) { return IS_UP ? 0 : activation_column(slots[token]) / GROUP; }

// A gate and an up matrix of one format share a pass. Otherwise each has its own.
Source find_source(Pass p, uint group) {
    const uint matrix = IS_UP ? own_row / 16 % 2 : 0, row = IS_UP ? own_row / 32 * 16 + own_row % 16 : own_row;
    const bool is_wanted = FORMAT1 == GPU_NO_FORMAT || (matrix == 1 ? slabs[1].format : slabs[0].format) == p.format;
    const bool reads_up = is_wanted ? matrix == 1 : matrix == 0;
    gpu_slab slab = slabs[0];
    if (IS_UP && reads_up) {
        slab.panels = slabs[1].panels;
        slab.codebook = slabs[1].codebook;
        slab.panel_bytes = slabs[1].panel_bytes;
    }
    return Source(find_row(slab, min(first_row + row, n_out - 1)), group, 1, is_wanted);
}

// Returns the expert of a token's choice. For a single token, the workgroup that comes first among
// those of the last choice also writes out all the choices.
uint find_expert(uint token, uint slot) {
    if (TOKENS > 1 || router.scores == 0) return find_choice(token, slot).expert;
    if (gl_SubgroupID == 0) {
        choose_experts(0, slot + 1);
        if (slot == N_USED - 1 && first_row == 0) write_choices(0);
    }
    barrier();
    return chosen[slot];
}

// Fills `slots`, and returns a bit for each token that uses the branch.
uint find_tokens(uint own_slot, uint expert) {
    if (thread < TOKENS) {
        uint found = thread < router.n_rows ? own_slot : ABSENT;
        if (TOKENS > 1 && found < N_USED) {
            found = ABSENT;
            for (uint slot = 0; slot < N_USED; slot++)
                if (find_choice(thread, slot).expert == expert) found = slot;
        }
        slots[thread] = found;
    }
    if (TOKENS == 1) return 1;
    barrier();
    uint tokens = 0;
    [[unroll]] for (uint t = 0; t < TOKENS; t++) tokens |= uint(slots[t] != ABSENT) << t;
    return tokens;
}

void write_result(uint token, uint index) {
    const uint row = first_row + index, slot = slots[token];
    if (slot == ABSENT || row >= n_out) return;
    const uint at = IS_UP ? index / 16 * 32 + index % 16 : index;
    const float first = slabs[0].scale * find_product(token, at) + find_bias(slabs[0], row);
    if (!IS_UP) {
        store_result(token * (N_USED + 1) + slot, row, first);
        return;
    }
    const float up = slabs[1].scale * find_product(token, at + 16) + find_bias(slabs[1], row);
    store_result(token, activation_column(slot) + row, activate(vec4(first), vec4(up)).x);
}

void main() {
    const uint dense_out = IS_UP || args.n_dense == 0 ? args.n_dense : args.stride;
    const uint n_dense_workgroups = divide_up(dense_out, OUTPUTS);
    const bool is_dense = SIZE == 0 || gl_WorkGroupID.x < n_dense_workgroups;
    n_out = is_dense ? dense_out : IS_UP ? SIZE : args.stride;
    first_row = gl_WorkGroupID.x * OUTPUTS;
    uint token = 0, slot = N_USED, expert = 0;
    if (!is_dense) {
        const uint index = gl_WorkGroupID.x - n_dense_workgroups, per_choice = divide_up(IS_UP ? SIZE : args.stride, OUTPUTS);
        first_row = index % per_choice * OUTPUTS;
        token = index / per_choice / max(N_USED, 1);
        slot = index / per_choice - token * N_USED;
        expert = find_expert(token, slot);
    }
    const uint tokens = find_tokens(slot, expert);
    if (findLSB(tokens) != token) return;
    const uint within = expert * divide_up(n_out, GPU_SLAB_ROWS) + first_row / GPU_SLAB_ROWS;
    [[unroll]] for (uint i = 0; i < (IS_UP ? 2 : 1); i++)
        slabs[i] = Slabs(args.slabs).at[(is_dense ? args.dense[i] : args.routed[i]) + within];

    begin();
    const uint n_passes = IS_UP && FORMAT1 != GPU_NO_FORMAT && slabs[0].format != slabs[1].format ? 2 : 1;
    [[dont_unroll]] for (uint i = 0; i < n_passes; i++)
        multiply(Pass(i == 0 ? slabs[0].format : slabs[1].format, slabs[0].n_groups, tokens, i));
    gather_sums();
    for (uint i = thread; i < TOKENS * OUTPUTS; i += THREADS) write_result(i / OUTPUTS, i % OUTPUTS);
}
