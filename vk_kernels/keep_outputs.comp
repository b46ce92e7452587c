// keep_outputs.comp: moves the output rows to the front. Rows only move to lower indices, and each
// thread has its own columns, so this works in place.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_keep_outputs);

void main() {
    uint i = gl_GlobalInvocationID.x;
    for (uint row = 0; row < args.n_outputs && 4 * i < args.stride; row++) {
        Vectors from = Vectors(row_address(args.x, Rows(args.rows).at[row].source, args.stride));
        Vectors(row_address(args.x, row, args.stride)).at[i] = from.at[i];
    }
}
