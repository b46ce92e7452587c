// gate_streams.comp: OP_GATE_STREAMS.
#version 460
#include "common.glsl"

#include "row_op.glsl"

void main() {
    for_each_vector(i, STREAM) {
        vec4 sum = vec4(0);
        [[unroll]] for (uint s = 0; s < N_STREAMS; s++) sum += load(IN0, s * STREAM + i) * sigmoid(load(IN1, s * STREAM + i));
        store(OUT0, i, sum);
    }
    if (OUT1_WIDTH > 0 && thread == 0) store(OUT1, 0, 2 * sigmoid(load(IN2, 0)));
}
