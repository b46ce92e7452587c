// gate.comp: OP_GATE. A thread has four values, and MODE is the op_gate.
#version 460
#include "common.glsl"

#include "row_op.glsl"

const uint GATE_SIGMOID = 1, GATE_GELU = 3;
const uint N_GATES = MAX(IN1_WIDTH, 1), HEAD = MAX(IN0_WIDTH / N_GATES, 1);

// The padding after the last head takes that head's gate.
vec4 load_gates(uint i) {
    if (HEAD == 1) return load(IN1, i);
    vec4 gates;
    [[unroll]] for (uint n = 0; n < 4; n++) {
        const uint head = min((4 * i + n) / HEAD, N_GATES - 1);
        gates[n] = load(IN1, head / 4)[head % 4];
    }
    return gates;
}

void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (4 * i >= IN0_WIDTH) return;
    vec4 gates = load_gates(i);
    if (MODE == GATE_SIGMOID) gates = sigmoid(gates);
    if (MODE == GATE_GELU) gates = gelu(gates);
    store(OUT0, i, load(IN0, i) * gates);
}
