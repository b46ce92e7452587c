// gate_message.comp: OP_GATE_MESSAGE.
#version 460
#include "common.glsl"

#include "row_op.glsl"

void main() {
    for_each_vector(i, STREAM)
        store(OUT0, i, (1 - softcap(load(IN2, i), 1)) * load(IN0, i) + softcap(load(IN3, i), 1) * load(IN1, i));
}
