// gather.comp: sums the weighted outputs of a row's MoE experts, in a fixed order.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_gather);

void main() {
    const uint i = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y, first = row * (args.n_used + 1);
    if (4 * i >= args.width) return;
    Vectors y = Vectors(row_address(args.y, row, args.stride));
    vec4 sum = MODE == GPU_ADD ? y.at[i] : vec4(0);
    for (uint at = first; at < first + args.n_added; at++)
        sum += Choices(args.choices).at[at].weight * load_vector(input_row(args.x, at, args.width), i);
    y.at[i] = sum;
}
