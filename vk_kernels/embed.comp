// embed.comp: dequantizes each token's row of the embedding, and zeroes the residual's columns
// after it, but for any that takes the token. A thread handles one group of 32.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_embed);

#include "formats.glsl"

void main() {
    load_tables();
    uint group = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
    Vectors y = Vectors(row_address(args.y, row, args.stride));
    if (group >= args.n_groups) {
        for (uint i = 0; i < 8 && group * GROUP < args.stride; i++) y.at[8 * group + i] = vec4(0);
        if (group == args.token_group) y.at[8 * group].x = Rows(args.rows).at[row].token;
        return;
    }
    uint token = Rows(args.rows).at[row].token;
    Row table = find_row(Slabs(args.slabs).at[token / GPU_SLAB_ROWS], token);
    Raw raw = fetch(FORMAT0, table, group);
    Group g = decode(FORMAT0, raw, group);
    [[unroll]] for (uint i = 0; i < 8; i++) {
        vec4 values = is_float(FORMAT0) ? float_weights(FORMAT0, raw, i)
                                        : code_weights(g.codes[i / 4][i % 4], g.scales[i / 4], g.mins[i / 4]);
        y.at[8 * group + i] = args.scale * values;
    }
}
