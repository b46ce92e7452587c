// input.glsl: reads a matmul's input, which args.from describes, with its RMSNorm weights and gate
// applied. The caller applies 1 / rms, since it can do that once, to a scale or to a sum.

layout(constant_id = GPU_ID_NORM) const uint NORM = 0;
layout(constant_id = GPU_ID_GATE) const uint GATE = 0;

const uint GATE_SIGMOID = 1, GATE_SILU = 2;

// `i` counts vectors of four. Rows are padded to a group with zeros.
vec4 raw_input(uint row, uint i) { return load_vector(input_row(args.from.x, row, args.from.stride), i); }

// Four values of the input, with what they are multiplied by.
struct Input {
    vec4 x, norm, gate;
};

// Fetches vector first + i. Vectors with one `first` and constants for `i` share their arithmetic.
Input fetch_input(uint row, uint first, uint i) {
    const uint offset = first * (COMPACT_INPUT ? 8 : 16);
    Input v = Input(load_vector(input_row(args.from.x, row, args.from.stride) + offset, i), vec4(1), vec4(0));
    if (NORM != 0) v.norm = Vectors(args.from.norm + 16 * (NORM == GPU_WHOLE_ROW ? first : first % (NORM / 4))).at[i];
    if (GATE != 0) v.gate = load_vector(input_row(args.from.gates, row, args.from.gate_stride) + offset, i);
    return v;
}

vec4 weigh(Input v) {
    vec4 x = v.x * v.norm;
    return GATE == 0 ? x : (GATE == GATE_SILU ? x * v.gate : x) * sigmoid(v.gate);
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
