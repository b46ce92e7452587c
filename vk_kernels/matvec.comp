// matvec.comp: all the mat-vec products of one op: SIZE matrices whose outputs lie side by side. A
// workgroup has OUTPUTS rows of one of them. In MLA, a weight has a matrix for each attention head,
// and workgroup z is the head. Narrow matrices may have workgroups of less than a panel.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_matvec);

#include "matvec.glsl"

gpu_slab slab;
uint first_row, n_out;
bool is_padding; // all of the workgroup's rows are

const bool IS_NARROW = OUTPUTS < GPU_PANEL_ROWS;

uint padded_end(uint i) { return IS_NARROW ? round_up(args.ends[i], GROUP) : args.ends[i]; }

Source find_source(Pass p, uint group) {
    return Source(find_row(slab, min(first_row + own_row, n_out - 1)), group, 1, true);
}

uint first_input_group(Pass p, uint token) { return gl_WorkGroupID.z * p.n_groups; }

// Finds the workgroup's matrix, and returns the column at which that matrix's outputs start.
uint find_matrix() {
    uint part = args.parts[0], start = 0, end = padded_end(0), unpadded = args.ends[0];
    first_row = gl_WorkGroupID.x * OUTPUTS;
    [[unroll]] for (uint i = 1; i < SIZE; i++) {
        if (start + first_row < end) break;
        first_row -= round_up(end - start, OUTPUTS);
        part = args.parts[i];
        start = end;
        end = padded_end(i);
        unpadded = args.ends[i];
    }
    is_padding = IS_NARROW && start + first_row >= unpadded;
    n_out = end - start;
    slab = Slabs(args.slabs).at[part + gl_WorkGroupID.z * args.expert_slabs + first_row / GPU_SLAB_ROWS];
    return start + gl_WorkGroupID.z * n_out;
}

void main() {
    const uint start = find_matrix();
    if (is_padding) {
        if (thread < OUTPUTS) store_result(0, start + first_row + thread, 0);
        return;
    }
    begin();
    multiply(Pass(slab.format, slab.n_groups, (1 << args.n_rows) - 1, 0));
    gather_sums();
    for (uint i = thread; i < (TOKENS == 1 ? 1 : args.n_rows) * OUTPUTS; i += THREADS) {
        const uint token = i / OUTPUTS, row = first_row + i % OUTPUTS;
        if (row >= n_out) continue;
        const float product = slab.scale * find_product(token, i % OUTPUTS) + find_bias(slab, row);
        store_result(token, start + row, apply_cap(vec4(product)).x);
    }
}
