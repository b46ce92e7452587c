// update_streams.comp: OP_UPDATE_STREAMS.
#version 460
#include "common.glsl"

#include "row_op.glsl"

void main() {
    const vec4 post = IN1_WIDTH > 0 ? load(IN1, 0) : vec4(1);
    mat4 mixing = mat4(1); // column i has what stream i takes from each
    if (IN1_WIDTH > N_STREAMS) mixing = transpose(mat4(load(IN1, 1), load(IN1, 2), load(IN1, 3), load(IN1, 4)));
    vec4 squares = vec4(0);
    for_each_vector(i, STREAM) {
        mat4 streams = mat4(0);
        [[unroll]] for (uint s = 0; s < N_STREAMS; s++)
            if (IN0_WIDTH == 0 || IN1_WIDTH > 0) streams[s] = load(OUT0, s * STREAM + i);
        if (IN1_WIDTH > N_STREAMS) streams = streams * mixing;
        if (IN0_WIDTH > 0) streams += outerProduct(load(IN0, i), post);
        [[unroll]] for (uint s = 0; s < N_STREAMS; s++) {
            if (IN0_WIDTH > 0) store(OUT0, s * STREAM + i, streams[s]);
            squares[s] += dot(streams[s], streams[s]);
        }
    }
    if (OUT1_WIDTH == 0) return;
    vec4 factors;
    [[unroll]] for (uint s = 0; s < N_STREAMS; s++) factors[s] = norm_factor(squares[s], SIZE, args.epsilon) / N_STREAMS;
    for_each_vector(i, STREAM) {
        [[unroll]] for (uint s = 0; s < N_STREAMS; s++)
            store(OUT1, s * STREAM + i, factors[s] * load(OUT0, s * STREAM + i) * load_weights(0, s * STREAM + i));
    }
}
