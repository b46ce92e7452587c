// select.comp: moves the output rows to the front. Rows only move down, so a thread that has a
// column to itself can do that in place.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_select);

void main() {
    uint i = gl_GlobalInvocationID.x;
    for (uint row = 0; row < args.n_outputs && 4 * i < args.stride; row++) {
        Vectors from = Vectors(row_address(args.x, Rows(args.rows).at[row].source, args.stride));
        Vectors(row_address(args.x, row, args.stride)).at[i] = from.at[i];
    }
}
