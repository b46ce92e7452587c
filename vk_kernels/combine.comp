// combine.comp: for a single token, the weighted sum of the down projections of the dense branch and
// of the chosen MoE experts, which are SIZE wide. A workgroup has OUTPUTS outputs. It reads the
// experts, whose format is FORMAT0, as one wide matrix, and then the dense branch.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_experts);

#include "matvec.glsl"

#define router args.route
#include "route.glsl"

const uint EXPERT_GROUPS = SIZE / GROUP, ROUTED = 0, DENSE = 1;

#define first_row (gl_WorkGroupID.x * OUTPUTS)
#define n_out args.stride // there is no second row for it to be the distance to

// The slab of one of the token's choices. That of the dense branch is number N_USED.
gpu_slab find_slab(uint slot, uint expert) {
    const uint first = slot == N_USED ? args.dense[0] : args.routed[0] + expert * divide_up(n_out, GPU_SLAB_ROWS);
    return Slabs(args.slabs).at[first + first_row / GPU_SLAB_ROWS];
}

Source find_source(Pass p, uint group) {
    const uint slot = p.index == DENSE ? N_USED : group / EXPERT_GROUPS;
    const gpu_choice choice = find_choice(0, slot);
    const gpu_slab slab = find_slab(slot, choice.expert);
    return Source(find_row(slab, min(first_row + own_row, n_out - 1)), p.index == DENSE ? group : group % EXPERT_GROUPS,
                  choice.weight * slab.scale, slab.n_groups > 0);
}

uint first_input_group(Pass p, uint token) { return p.index == DENSE ? 0 : args.n_dense / GROUP; }

// The slices share the choices' biases between them.
void add_biases(uint n_slots) {
    for (uint slot = own_slice; slot < n_slots; slot += K_SLICES) {
        const gpu_choice choice = find_choice(0, slot);
        sums[0].x += choice.weight * find_bias(find_slab(slot, choice.expert), min(first_row + own_row, n_out - 1));
    }
}

void main() {
    const uint n_branches = args.n_dense > 0 ? 2 : 1;
    begin();
    [[dont_unroll]] for (uint i = 0; i < n_branches; i++) {
        const uint format = i == ROUTED || FORMAT1 == GPU_NO_FORMAT ? FORMAT0 : FORMAT1;
        multiply(Pass(format, i == ROUTED ? N_USED * EXPERT_GROUPS : args.n_dense / GROUP, 1, min(i, n_branches - 1)));
    }
    if (args.routed[1] != 0) add_biases(N_USED + n_branches - 1);
    gather_sums();
    if (thread < OUTPUTS && first_row + thread < n_out) store_result(0, first_row + thread, find_product(0, thread));
}
