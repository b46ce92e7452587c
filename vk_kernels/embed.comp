// embed.comp: looks up each token's row. A thread has one group.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_embed);

#include "formats.glsl"

void main() {
    load_tables();
    uint group = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
    if (group >= args.n_groups) return;
    uint token = Rows(args.rows).at[row].token;
    Row table = find_row(Slabs(args.slabs).at[token / GPU_SLAB_ROWS], token);
    vec4 values[8] = to_floats(FORMAT0, fetch(FORMAT0, table, group), group);
    Vectors y = Vectors(row_address(args.y, row, args.stride));
    [[unroll]] for (uint i = 0; i < 8; i++) y.at[8 * group + i] = values[i];
}
