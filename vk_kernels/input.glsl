// input.glsl: reads a matmul's input, which args.from describes, with its RMSNorm weights and gate
// applied. The caller applies 1 / rms, since it can do that once, to a scale or to a sum.

layout(constant_id = GPU_ID_NORM) const uint NORM = 0;
layout(constant_id = GPU_ID_GATE) const uint GATE = 0;

const uint GATE_SIGMOID = 1, GATE_SILU = 2;

// `i` counts vectors of four. Rows are padded to a group with zeros.
vec4 raw_input(uint row, uint i) {
    return Vectors(row_address(args.from.x, row, args.from.stride)).at[i];
}

vec4 weighted_input(uint row, uint i) {
    vec4 x = raw_input(row, i);
    if (NORM != 0) x *= Vectors(args.from.norm).at[NORM == GPU_WHOLE_ROW ? i : i % (NORM / 4)];
    if (GATE == 0) return x;
    vec4 gate = Vectors(row_address(args.from.gates, row, args.from.gate_stride)).at[i];
    return (GATE == GATE_SILU ? x * gate : x) * sigmoid(gate);
}

float norm_factor(float squares, uint n) { return inversesqrt(squares / n + args.from.epsilon); }

// For an RMSNorm of each head: returns 1 / rms of the head that holds the group.
float head_factor(uint row, uint group) {
    if (NORM <= GPU_WHOLE_ROW) return 1;
    float squares = 0;
    for (uint i = 0; i < NORM / 4; i++) {
        vec4 x = raw_input(row, group * GROUP / NORM * (NORM / 4) + i);
        squares += dot(x, x);
    }
    return norm_factor(squares, NORM);
}

// For an RMSNorm of the whole row: returns this thread's part of the sum of squares.
float partial_squares(uint row) {
    float squares = 0;
    for (uint i = thread; 4 * i < args.from.width; i += THREADS) {
        vec4 x = raw_input(row, i);
        squares += dot(x, x);
    }
    return squares;
}
