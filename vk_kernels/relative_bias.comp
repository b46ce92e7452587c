// relative_bias.comp: OP_RELATIVE_BIAS. A workgroup has one head of one row, whose query has SIZE
// values. The vectors are the queries' scales and the table.
#version 460
#include "common.glsl"

#include "row_op.glsl"

const uint EXTENT = OUT0_WIDTH / MAX(IN0_WIDTH / SIZE, 1) / 4;

void main() {
    const uint head = gl_WorkGroupID.x;
    vec4 query[SIZE / 4];
    float squares = 0;
    [[unroll]] for (uint i = 0; i < SIZE / 4; i++) {
        query[i] = load(IN0, head * SIZE / 4 + i) * load_weights(0, head * SIZE / 4 + i);
        squares += dot(query[i], query[i]);
    }
    const float factor = clip_factor(squares) * query_gain(Rows(args.rows).at[own_row].position);
    for_each_vector(i, EXTENT) {
        vec4 sum = vec4(0);
        [[unroll]] for (uint k = 0; k < SIZE; k++) sum += query[k / 4][k % 4] * load_weights(1, k * round_up(EXTENT, GROUP / 4) + i);
        store(OUT0, head * EXTENT + i, factor * sum);
    }
}
